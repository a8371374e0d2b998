// Tells a model's current line of history from what rollbacks have undone, and judges which of its
// checkpoints a rollback should return to.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "gradwire/server_status.h"
#include "server/reduce/round/history.h"

namespace gradwire::server {

// How a model came to its current state. Each checkpoint holds the lineage of its own time.
struct Lineage {
  // The versions whose numbers lie strictly between those of a checkpoint and of the rollback to
  // it.
  struct Gap {
    uint64_t checkpoint = 0;
    uint64_t rollback = 0;
  };

  bool IsUndone(uint64_t version) const;

  // Oldest first.
  std::vector<Gap> undone;
  // The number of the last round that closed before the latest rollback.
  uint64_t rollback_round = 0;
};

// What a model's checkpoints are judged against.
struct RunSoFar {
  // The number of the newest version, which only the workers may hold.
  uint64_t version = 0;
  Lineage lineage;
  std::vector<RecordPtr> history;
  std::set<std::string> evicted;
};

// Sets `undone`, `outliers` and `candidate` in each checkpoint, as admin.proto describes them.
void JudgeCheckpoints(const RunSoFar& run, std::span<KeptCheckpoint> checkpoints);

}  // namespace gradwire::server
