#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/connection.h"
#include "common/base/status_macros.h"
#include "common/tensor/bundle_writer.h"
#include "gradwire/client.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::internal {

// Adds a caller's tensor to `layout`, and checks that it has the bytes its spec calls for.
absl::Status AddChecked(const TensorSpec& spec, size_t bytes, Encoding compression, Layout& layout);

// A caller's tensors on their way up, sent from where they lie.
//
// gRPC may still point into them after a write, so the destructor waits until it lets go: finish
// or cancel the call first.
class Outgoing {
 public:
  explicit Outgoing(Encoding compression, Progress progress = nullptr)
      : compression_(compression), progress_(std::move(progress)) {}
  ~Outgoing();

  absl::Status Add(const TensorView& tensor);
  absl::Status Add(std::span<const TensorView> tensors);

  // Writes the whole bundle, the first chunk with the header that `request` holds. A stream that
  // breaks is no error here: its own status says why.
  template <typename Stream, typename Request>
  absl::Status WriteTo(Stream& stream, Request request, const BufferPool& pool) const {
    return ForEachChunk(pool, *request.mutable_chunk(), [&] {
      const bool open = stream.Write(request);
      request.clear_header();
      if constexpr (requires { request.clear_priorities(); }) request.clear_priorities();
      return open;
    });
  }

  // The whole of a call that has one response, with retries.
  template <typename Stub, typename Request, typename Response>
  absl::StatusOr<Response> SendTo(
      Connection& connection, Stub& stub,
      std::unique_ptr<grpc::ClientWriter<Request>> (Stub::*method)(grpc::ClientContext*, Response*),
      const Request& request) const {
    return Retries(connection).Run([&]() -> absl::StatusOr<Response> {
      Context context(connection);
      Response response;
      const auto stream = (stub.*method)(context.get(), &response);
      const absl::Status sent = WriteTo(*stream, request, connection.pool());
      if (!sent.ok()) return context.Abandon(*stream, sent);
      stream->WritesDone();
      GW_RETURN_IF_ERROR(context.Translate(stream->Finish()));
      return response;
    });
  }

 private:
  absl::Status ForEachChunk(const BufferPool& pool, v1::TensorChunk& chunk,
                            absl::FunctionRef<bool()> write) const;

  const Encoding compression_;
  const Progress progress_;
  Layout layout_;
  std::vector<const std::byte*> bytes_;
  absl::Notification returned_;
  std::shared_ptr<void> loan_{nullptr, [this](void*) { returned_.Notify(); }};
};

}  // namespace gradwire::internal
