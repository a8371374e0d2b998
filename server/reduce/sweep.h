// Runs the aggregator's passes on the executor's threads, for the code that closes or folds a
// round. A pass is a round's arithmetic, cut into slices, and a sweep runs each slice once.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/reduce/aggregator.h"
#include "server/runtime/shared_bundle.h"
#include "server/runtime/task.h"

namespace gradwire::server {

// Runs `work`, and converts the aggregator's exceptions and allocation failures into a status. If
// the device has failed permanently (DeviceLost), it exits the process.
absl::Status CatchAsStatus(absl::FunctionRef<void()> work);

// Calls `work` for each slice, on several threads, and starts no more slices once one has thrown.
// It yields every few slices, so that a large model does not hold up a small one. Await it on the
// executor.
Task<absl::Status> Sweep(Executor& executor, size_t slices, std::function<void(size_t)> work);

// Calls `apply` for the slices in [first, stop). As slices finish, it advances `output` so that
// readers can send the finished prefix. Reduction i of the pass fills tensor `places[i]`. The
// caller must finish `output` after the last slice.
Task<absl::Status> FillSlices(Executor& executor, const Pass& pass, size_t first, size_t stop,
                              const std::vector<uint32_t>& places, SharedBundle& output,
                              std::function<void(size_t)> apply);

}  // namespace gradwire::server
