// Converts a checkpoint to and from its state.json file, which holds everything but the tensors.
// checkpoint_format.cc calls these functions.
#pragma once

#include "absl/status/status.h"
#include "server/reduce/training/checkpoint.h"
#include "server/storage/file_system.h"
#include "server/storage/json.h"

namespace gradwire::server {

// Returns the contents of state.json for `checkpoint`.
Json StateOf(const Checkpoint& checkpoint);
// Parses state.json into a checkpoint without tensors. Throws if a required key is missing or has
// the wrong type.
Checkpoint CheckpointOf(const Json& state);
// Describes a checkpoint without judging it, and converts that to and from the `summary` in its
// manifest. That spares a listing from reading each state.json, with its long history.
KeptCheckpoint Summarize(const Checkpoint& checkpoint);
Json SummaryToJson(const KeptCheckpoint& summary);
// Throws as CheckpointOf does.
KeptCheckpoint SummaryOf(const Json& json);
// Checks invariants that the server relies on and that a checksum cannot prove, such as consecutive
// round numbers. Returns DATA_LOSS, naming `path`, if one is violated.
absl::Status ValidateCheckpoint(const Checkpoint& checkpoint, const Path& path);

}  // namespace gradwire::server
