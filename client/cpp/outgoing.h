// The upload path of every call that sends tensors. It splits the tensors among the shards, encodes
// them, and writes them to a gRPC stream as a bundle: their specs, then their bytes, in chunks.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/connection.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/residuals.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/tensor/bundle_writer.h"
#include "gradwire/client.h"
#include "gradwire/rows.h"

namespace gradwire::internal {

// Adds a caller's tensor to `layout`, and checks that it has the bytes its spec calls for.
absl::Status AddChecked(const TensorSpec& spec, size_t bytes, Encoding compression, Layout& layout);

// Returns the header of a new push, without the model's name.
v1::PushHeader NewPushHeader(Connection& connection, const PushOptions& options);

// Returns true for a buffer whose values go with every step's gradients.
inline bool IsSentWithGradients(const TensorSpec& spec) {
  return spec.is_buffer && spec.alias_of.empty() && IsReducible(spec.dtype);
}

// Returns the views that make up the first of `tensors`: two if it is sparse, and otherwise one.
inline std::span<const TensorView> FirstTensor(std::span<const TensorView> tensors) {
  return tensors.first(tensors.size() > 1 && IsRows(tensors[1].spec) ? 2 : 1);
}

// Uploads a caller's tensors directly from the caller's memory: all of each tensor to one server,
// or a part of each to every shard. Once all tensors are added, different threads may write to
// different shards at the same time.
//
// gRPC may still reference the tensors after a write returns, so the destructor blocks until gRPC
// has released them. Finish or cancel the call before destroying an Outgoing.
class Outgoing {
 public:
  struct Options {
    Encoding compression = Encoding::kNone;
    uint32_t shards = 1;
    // True if the reply is received while the upload is still in progress.
    bool overlap = false;
    // The error feedback state. Null turns error feedback off for INT8, and top-k needs it.
    Residuals* residuals = nullptr;
    Progress progress;
    bool sends_drifts = false;
    // If set, it is called with a tensor's index before that tensor or an earlier one is read, and
    // may block until they have their values. An error ends the upload.
    std::function<absl::Status(size_t)> await_tensor;
    // If set, it is called after a shard's last chunk, and may write further messages.
    std::function<absl::Status(Call&)> after_last_chunk;
  };

  explicit Outgoing(const Options& options)
      : options_(options), progress_(options.progress, options.shards), uploads_(options.shards) {
    if (is_topk_) options_.compression = Encoding::kNone;
  }
  ~Outgoing();

  bool overlaps() const { return options_.overlap; }

  // Adds a tensor to the upload. Its name decides which shard gets which part. If `cut_as` is
  // given, that name is used instead, so that related tensors are split in the same way.
  absl::Status Add(const TensorView& tensor, std::string_view cut_as = "");
  // The same for several tensors, which may be sparse.
  absl::Status Add(std::span<const TensorView> tensors, std::string_view cut_as = "");
  // Adds a tensor that is sent in full to every shard.
  absl::Status AddUncut(const TensorView& tensor);

  // Returns the parts of the tensors that go to one shard.
  std::vector<TensorView> PartsOn(uint32_t shard) const;

  // Writes all of a shard's chunks to `call`. The fields of `request` are sent with the first chunk
  // only. A broken call is not reported here: the caller gets the cause from Finish().
  absl::Status WriteTo(Call& call, Message& request, const BufferPool& pool, uint32_t shard);

  // Runs a complete client-streaming call to one shard, with retries unless `retry` is false. For
  // each attempt, `begin(call)` returns the request that will carry the first chunk, and may write
  // other requests before it.
  template <typename Response, typename Begin>
  absl::StatusOr<Response> SendTo(Connection& connection, std::string_view method, uint32_t shard,
                                  const Begin& begin, bool retry = true) {
    bool is_retry = false;
    const auto attempt = [&]() -> absl::StatusOr<Response> {
      Call call(connection, method);
      auto request = begin(call);
      if (std::exchange(is_retry, true)) MarkAsRetry(request);
      const absl::Status sent = WriteTo(call, request, connection.pool(), shard);
      if (!sent.ok()) return call.Abandon(sent);
      call.EndSending();
      Response response;
      call.Read(response);
      GW_RETURN_IF_ERROR(call.Finish());
      return response;
    };
    return retry ? Retries(connection).Run(attempt) : attempt();
  }

 private:
  // The parts of the tensors that go to one shard. `bytes` and `residuals` are indexed like
  // `layout`.
  struct ShardUpload {
    Layout layout;
    std::vector<const std::byte*> bytes;
    std::vector<float*> residuals;
    std::optional<BundleWriter> writer;
    // The chunks encoded so far, kept only with error feedback. Encoding updates the residuals, so
    // a retry must resend these chunks instead of encoding them again.
    std::vector<absl::Cord> made;
  };

  absl::Status AddTopK(const TensorView& tensor, std::string_view cut_as);
  absl::Status AddRows(const TensorView& indices, const TensorView& rows, std::string_view cut_as);
  // Returns the writer for a new attempt. It starts from the beginning, except with error feedback,
  // where the existing writer continues after the chunks in `upload.made`.
  BundleWriter& Rewind(ShardUpload& upload, const BufferPool& pool);

  Options options_;
  // If true, tensors are packed as they are added, and `options_` says to encode nothing.
  const bool is_topk_ = options_.compression == Encoding::kTopK;
  std::deque<std::string> packed_;
  MergedProgress progress_;
  // The specs of the unsplit tensors. Used only with several shards, and for top-k tensors.
  Layout whole_;
  std::vector<ShardUpload> uploads_;
  std::vector<Residuals::Values> borrowed_;
  absl::Notification returned_;
  // Every chunk that points into the caller's memory holds a reference to this. Releasing the last
  // reference notifies `returned_`.
  std::shared_ptr<void> loan_{nullptr, [this](void*) { returned_.Notify(); }};
};

}  // namespace gradwire::internal
