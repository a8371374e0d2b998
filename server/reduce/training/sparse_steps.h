// What a Trainer does so that the reply to a step is small: it publishes few changes, and sends
// them as deltas.
#pragma once

#include <span>

#include "server/reduce/training/plan.h"
#include "server/runtime/download.h"
#include "server/runtime/executor.h"
#include "server/runtime/task.h"

namespace gradwire::server {

// Sets most changes of the parameters among `stepped` back in `next`, which nobody reads yet. The
// tensors in `written` keep all their changes, because workers get them whole. Await it on the
// executor.
Task<absl::Status> HoldBackChanges(Executor& executor, const Plan& plan,
                                   std::span<const uint32_t> stepped,
                                   std::span<const uint32_t> written, const Bundle& current,
                                   const Bundle& next);

// Returns `whole` with the deltas that DeltaLog::Since has found for the same version. Buffers and
// written tensors stay whole, because workers no longer hold what their deltas start from.
BundleView WithDeltas(BundleView whole, const Bundle& deltas);

}  // namespace gradwire::server
