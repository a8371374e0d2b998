// Writes and reads the files of one checkpoint, for CheckpointFolder. docs/state-format.md
// describes the files.
#pragma once

#include "server/reduce/training/checkpoint.h"
#include "server/storage/checkpoint_weights.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

// Writes the checkpoint's files into `folder`, which must exist. Syncs each file, but not the
// folder. Takes over the files of `earlier` that hold unchanged weights, if that is worth it.
// Returns where the weights are, without a `folder`.
absl::StatusOr<StoredWeights> WriteCheckpoint(FileSystem& files, const Path& folder,
                                              Checkpoint checkpoint, const StoredWeights& earlier);

// Reads a checkpoint, and verifies the checksums of all its files. Tensor data is loaded later,
// when the caller reads it from the result. Returns DATA_LOSS if a file is corrupt, and
// UNIMPLEMENTED if a newer release wrote the checkpoint.
absl::StatusOr<Checkpoint> ReadCheckpoint(FileSystem& files, const Path& folder);
// Describes a checkpoint, without reading or verifying its tensors.
absl::StatusOr<KeptCheckpoint> ReadSummary(FileSystem& files, const Path& folder);

}  // namespace gradwire::server
