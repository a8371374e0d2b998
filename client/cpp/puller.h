// The first half of every pull: it opens a call to each shard, and waits until all of them offer
// the same version. Pull, PullEach and Subscription then read the tensors, each in its own way.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "client/cpp/incoming.h"
#include "client/cpp/pull.h"
#include "client/cpp/transport/call.h"

namespace gradwire::internal {

// Returns the retries for attempts that call all of `shards`.
Retries RetriesOf(const Shards& shards);

// Returns the layout of the whole, dense tensors of which one of `shards` has sent its parts.
absl::StatusOr<Layout> WholeLayout(const Shards& shards, const Layout& sent);

// Makes one attempt at a pull, across all shards. Its arguments must outlive it.
class Puller {
 public:
  // `base` and `holds` are as in PullRequest.
  Puller(const Shards& shards, std::string_view model, const PullOptions& options,
         const PullTarget& aim, std::optional<Version> base = std::nullopt, uint64_t holds = 0);
  ~Puller();

  // Returns the version whose tensors are on their way, or nullopt if `have` is still the newest.
  absl::StatusOr<std::optional<ModelInfo>> Agree(const std::optional<Version>& have,
                                                 const google::protobuf::Duration& wait);

  // Passes a shard's next chunk to `sink`. Returns false once the call has ended well.
  absl::StatusOr<bool> ReadChunk(uint32_t shard,
                                 absl::FunctionRef<absl::Status(const v1::TensorChunk&)> sink);
  // Passes all of a shard's chunks to `incoming`.
  absl::Status ReadTensors(uint32_t shard, Incoming& incoming);

  // Runs `work` for all shards in parallel. A failure cancels the other shards' calls.
  absl::Status ForEach(absl::FunctionRef<absl::Status(uint32_t)> work) {
    return shards_.ForEach(work, &scope_);
  }
  // Cancels the calls. Any thread may call it.
  void Cancel() { scope_.Cancel(); }

 private:
  class Reader;

  // Returns the part with the highest version number.
  const ModelInfo& ahead() const;
  // Starts a pull on one shard, and stores its model info in `parts_`. A shard that lacks the model
  // gets version number 0.
  absl::Status Ask(uint32_t shard, const std::optional<Version>& have,
                   const google::protobuf::Duration& wait);
  // Fails if more waiting cannot make the shards match. `patient` is false once time has run out.
  absl::Status CheckHopeful(bool patient) const;
  // Waits briefly for the lagging shards. If all shards already match, requests the tensors from
  // those that sent none.
  absl::Status AskAgain();
  // Rolls all shards back if one has crashed, and otherwise tells those that have not moved since
  // `before_` to catch up with `lead`.
  absl::Status BringTogether(const ModelInfo& lead);

  const Shards& shards_;
  const std::string_view model_;
  const PullOptions& options_;
  const PullTarget& aim_;
  const std::optional<Version> base_;
  const uint64_t holds_;
  CancelScope scope_;
  std::vector<std::unique_ptr<Reader>> readers_;
  std::vector<ModelInfo> parts_;
  std::vector<ModelInfo> before_;
  absl::Status not_found_;
};

}  // namespace gradwire::internal
