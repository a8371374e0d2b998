#pragma once

#include <optional>
#include <string_view>

#include "client/cpp/connection.h"
#include "client/cpp/incoming.h"

namespace gradwire::internal {

// Into `targets`, or where `place` says, or else into new memory. With a `model_id`, a model that
// has another is refused before anything is written.
absl::StatusOr<std::optional<Snapshot>> Pull(Connection& connection, std::string_view model,
                                             const PullOptions& options, const Targets* targets,
                                             std::string_view model_id = "",
                                             const Placement& place = nullptr);

}  // namespace gradwire::internal
