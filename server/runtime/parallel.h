// Runs the pieces of one job side by side on the executor's threads.
#pragma once

#include <cstddef>
#include <functional>

#include "absl/status/status.h"
#include "server/runtime/executor.h"
#include "server/runtime/task.h"

namespace gradwire::server {

// Calls `work` for each piece, and starts no more pieces once one has failed or run out of memory.
// A thread yields after `between_yields` pieces, so that a large job does not hold up a small one.
// Await it on the executor.
Task<absl::Status> RunInParallel(Executor& executor, size_t pieces, size_t between_yields,
                                 std::function<absl::Status(size_t)> work);

// Returns the error for an allocation that the system refused.
absl::Status OutOfMemory();

}  // namespace gradwire::server
