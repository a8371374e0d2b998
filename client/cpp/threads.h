// Spreads a pass over large tensors across the processors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace gradwire::internal {

// Calls `work` for each piece, and returns when all are done. `bytes` is how much memory the pieces
// cover together, which decides how many threads are worth starting.
void RunOnThreads(size_t pieces, uint64_t bytes, absl::FunctionRef<void(size_t)> work);

}  // namespace gradwire::internal
