// Decides which of a model's checkpoints are kept, and at which versions a shard takes them. Both
// go by version numbers and prefer round ones, so that shards which never talk to each other keep
// checkpoints of the same versions. docs/recovery.md describes the result.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/reduce/environment.h"

namespace gradwire::server {

// What is known of a checkpoint on the disk.
struct Retained {
  // The number of its folder, which rises by 1 with each checkpoint.
  uint64_t serial = 0;
  // 0 if the checkpoint cannot be read.
  uint64_t version = 0;
  // True if a rollback has undone it.
  bool undone = false;
};

// Returns the indices of the checkpoints to remove, so that at most `keep` remain. `checkpoints`
// are oldest first. The newest two stay, then for a while the one that would undo a rollback, then
// the first. The others are thinned so that their spacing grows with their age.
std::vector<size_t> ChooseSurplus(std::span<const Retained> checkpoints, size_t keep);

// Returns whether a shard should save `version` as soon as it is published. `versions` have been
// published in the time `elapsed` since its last checkpoint.
bool IsCommonCheckpoint(const CheckpointSchedule& schedule, uint64_t version, uint64_t versions,
                        Seconds elapsed);

}  // namespace gradwire::server
