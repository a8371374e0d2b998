// An epoch tells apart versions whose numbers were used twice. A model's first epoch is random.
// Each later one is "FIRST.COUNT.KEPT.RANDOM": the model has gone back COUNT times, the last time
// to the version with the number KEPT. A sharded model's epoch lists its shards' epochs, with
// commas.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "gradwire/model.h"

namespace gradwire {

// Returns the epoch that follows `epoch` when the model goes back to version `kept`.
std::string NextEpoch(std::string_view epoch, uint64_t kept);

// Returns true if, seen from `epoch`, `version` is of another model, or has been undone by a crash
// or a rollback. A version from before the last two of those counts as undone, because an epoch
// does not say what the earlier one kept. An empty epoch matches any.
bool IsUndoneIn(std::string_view epoch, const Version& version);

// Returns true if `version` is the one to which its model last went back. A rollback publishes a
// later one at once, so only a model that has just restarted after a crash is there.
bool IsRestored(const Version& version);

}  // namespace gradwire
