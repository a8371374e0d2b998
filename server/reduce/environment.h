#pragma once

#include <atomic>
#include <functional>

#include "server/reduce/aggregator.h"
#include "server/runtime/executor.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// What rounds run on. Tests supply their own clock and executor.
struct Environment {
  Executor& executor;
  MemoryBudget& memory;
  Aggregator& aggregator;
  std::function<Moment()> now = Moment::Now;
  // Members are leaving because the server is, so no round may close without them.
  std::atomic<bool> stopping = false;
  // Rounds that have begun their arithmetic and wait for the rest of their uploads.
  std::atomic<size_t> overlapping = 0;
  // Raised whenever rounds should look at the time.
  Signal ticks;
};

}  // namespace gradwire::server
