// The rollback that a worker starts by itself after a shard's crash.
#pragma once

#include <span>
#include <string_view>

#include "client/cpp/shards.h"

namespace gradwire::internal {

// If a shard has lost steps in a crash, takes all shards back to their newest common checkpoint.
// `held` is this worker's version, if it has one. Returns false if no shard has, or there is no
// such checkpoint. Any number of workers may call it at once, in either language: they send one
// request id, so each shard acts once.
absl::StatusOr<bool> UndoCrash(const Shards& shards, std::string_view model,
                               std::span<const ModelInfo> parts, const Version& held);

}  // namespace gradwire::internal
