// Downloads one consistent version of a model from a server or from all its shards. Used by
// Client's pull methods and by Optimizer.
#pragma once

#include <optional>
#include <string_view>

#include "client/cpp/destination.h"
#include "client/cpp/shards.h"

namespace gradwire::internal {

class PendingVersion;

// Says where a pull writes its tensors: into `targets`, into the memory that `place` returns, or
// into new memory if neither is set.
struct PullTarget {
  const Targets* targets = nullptr;
  Placement place;
  // If not empty, the pull fails before writing anything when the server's model has a different
  // id, which means that it was deleted and created again.
  std::string model_id;
  // True if the caller trains the model. The pull then tells shards that stay behind to catch up.
  bool trains = false;
  // Set if the server takes the steps, to the version that the caller holds, or to an empty one.
  // A shard's crash then loses steps, so the pull first tries to take all shards back with it.
  std::optional<Version> undoes_crash_from;
  // If not null, `*torn` is set to true when the pull fails after it has begun to write.
  bool* torn = nullptr;
};

// Pulls `model`, with retries. Nothing is written until all shards offer the same version. Returns
// nullopt if `options.have` is still the newest. The Snapshot has tensors only if they were pulled
// into new memory. Unless the caller trains, a pull into its memory takes deltas from `have`.
absl::StatusOr<std::optional<Snapshot>> Pull(const Shards& shards, std::string_view model,
                                             const PullOptions& options, const PullTarget& aim);

// Writes a fetched version into `targets`, which should hold version `held`. A tensor that its
// delta does not fit is pulled whole. Returns the version that the targets then hold, which is a
// later one if the server no longer keeps the fetched one.
absl::StatusOr<ModelInfo> Load(const Shards& shards, const PendingVersion& pending,
                               const Targets& targets, const Version& held);

}  // namespace gradwire::internal
