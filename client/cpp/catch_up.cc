#include "client/cpp/catch_up.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/wire/messages.h"

namespace gradwire::internal {

absl::StatusOr<ModelInfo> CatchUp(Connection& connection, std::string_view name,
                                  const ModelInfo& ahead) {
  v1::CatchUpRequest request;
  request.set_model(name);
  request.set_number(ahead.version.number);
  request.set_steps(ahead.steps);
  GW_ASSIGN_OR_RETURN(
      const v1::CatchUpResponse response,
      CallUnary(connection, connection.reduce(), &v1::Reduce::Stub::CatchUp, request));
  return wire::FromProto(response.model());
}

absl::Status CatchUpLaggingShards(const Shards& shards, std::vector<ModelInfo>& parts) {
  const ModelInfo ahead =
      std::ranges::max(parts, {}, [](const ModelInfo& part) { return part.version.number; });
  return shards.ForEach([&](uint32_t shard) {
    ModelInfo& part = parts[shard];
    if (part.version.number == ahead.version.number) return absl::OkStatus();
    // A shard that is receiving a worker's upload stays behind, until that worker asks it to catch
    // up.
    GW_ASSIGN_OR_RETURN(part, CatchUp(shards[shard], part.name, ahead));
    return absl::OkStatus();
  });
}

}  // namespace gradwire::internal
