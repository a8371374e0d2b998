// The server-wide services and state that every Trainer and Group shares.
#pragma once

#include <atomic>
#include <functional>

#include "server/reduce/aggregator.h"
#include "server/runtime/executor.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// How often a model that changes is saved: once `interval` has passed or `rounds` rounds have
// closed since the last time. A value of 0 turns that trigger off.
struct CheckpointSchedule {
  Seconds interval{0};
  uint64_t rounds = 0;

  bool IsDue(Seconds elapsed, uint64_t rounds_closed) const {
    return (interval > Seconds::zero() && elapsed >= interval) ||
           (rounds > 0 && rounds_closed >= rounds);
  }
};

// Everything that rounds need in order to run. Tests supply their own clock and executor.
struct Environment {
  Executor& executor;
  MemoryBudget& memory;
  Aggregator& aggregator;
  std::function<Moment()> now = Moment::Now;
  CheckpointSchedule checkpoint_schedule;
  // True while the server shuts down. Members then leave only because of the shutdown, so no round
  // may close without them.
  std::atomic<bool> stopping = false;
  // The number of rounds that have begun their arithmetic and are waiting for uploads to finish.
  std::atomic<size_t> overlapping = 0;
  // Raised periodically, so that waiting rounds check their timeouts.
  Signal ticks;
};

}  // namespace gradwire::server
