// Brings a shard whose version number has fallen behind level with the others.
#pragma once

#include <string_view>
#include <vector>

#include "client/cpp/shards.h"

namespace gradwire::internal {

// Asks a lagging shard to advance to the version number and step count of `ahead`. Returns the
// shard's model info afterwards, which may still be behind.
absl::StatusOr<ModelInfo> CatchUp(Connection& connection, std::string_view name,
                                  const ModelInfo& ahead);

// Asks the lagging shards to catch up to the highest version number in `parts`, and updates
// `parts`. A push adds one to every shard's number, so it does not close an existing gap by itself.
absl::Status CatchUpLaggingShards(const Shards& shards, std::vector<ModelInfo>& parts);

}  // namespace gradwire::internal
