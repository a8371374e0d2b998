// Merges the answers of a model's shards into the one answer that the caller sees. `parts` has one
// answer for each shard, in shard order. A single server's answer is returned unchanged.
#pragma once

#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/client.h"

namespace gradwire::internal {

// The metadata key under which each shard stores the request id of the last push. All parts of one
// push have the same id.
inline constexpr const char* kPushKey = "gradwire.push";

// Returns true if all parts descend from the same push.
bool OfOnePush(std::span<const ModelInfo> parts);
// Returns true if all parts belong to one version: they have the same push and version number.
bool AreSameVersion(std::span<const ModelInfo> parts);
// Returns the SHARDS_DIFFER error that explains why `parts` do not match.
absl::Status ShardsDiffer(std::span<const ModelInfo> parts);

// Returns the spec of the whole, dense tensor of which `spec` is a part, or some elements.
TensorSpec WholeSpec(const TensorSpec& spec);

// Describes the whole model. Its id and epoch are comma-separated lists of the shards' own.
ModelInfo MergeShards(std::span<const ModelInfo> parts);
// Merges the outcomes and round records of an all-reduce or, with `of_step`, of an optimizer step.
// The most serious outcome wins. A step's ModelInfo is merged separately.
AllReduceResult MergeShards(std::span<const AllReduceResult> parts, bool of_step);
// Sets the weights, norms and outliers of `whole` from the shards' records of one round. Norms add
// in squares, and a worker is an outlier if any shard says so. `whole` may be one of the parts.
void MergeNorms(std::span<const RoundRecord* const> parts, RoundRecord& whole);
// Adds up the shards' resource use. Models and groups stay separate, under their per-shard names.
ServerStatus MergeShards(std::span<const ServerStatus> parts);

// Adds up the progress of the shards' transfers and reports it to `whole`. The callback is called
// by one thread at a time, and only after every shard has reported once.
class MergedProgress {
 public:
  MergedProgress(Progress whole, uint32_t shards) : whole_(std::move(whole)), parts_(shards) {}

  void Report(uint32_t shard, uint64_t done, uint64_t total);

 private:
  const Progress whole_;
  absl::Mutex mutex_;
  std::vector<std::optional<std::pair<uint64_t, uint64_t>>> parts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::internal
