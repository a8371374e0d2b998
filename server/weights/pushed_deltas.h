// Turns the deltas of a push back into whole tensors. Model does this before it drafts the version.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/task.h"
#include "server/weights/delta_log.h"
#include "server/weights/snapshot.h"

namespace gradwire::server {

// Returns the memory that ExpandDeltas takes for a bundle with this layout.
uint64_t BytesToExpand(const Layout& sent);

// The version that a push's deltas apply to. Both are null for a new model, and `log` may be.
struct DeltaBase {
  SnapshotPtr snapshot;
  std::shared_ptr<const DeltaLog> log;
};

// Returns `sent` with each delta replaced by the tensor that it makes. An unchanged tensor shares
// the memory of `base`. Fails with DELTA_MISMATCH unless every result has its delta's checksum.
// Await it on the executor.
Task<absl::StatusOr<Bundle>> ExpandDeltas(Executor& executor, const Bundle& sent, DeltaBase base,
                                          Reservation& reservation, BufferPool pool);

}  // namespace gradwire::server
