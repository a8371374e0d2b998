// Builds the result of an all-reduce for the tensors that every worker has sent as rows.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "server/reduce/round/round.h"

namespace gradwire::server {

// Replaces each tensor of `result` whose rows the closed round still has by the indices and the
// values of all those rows, and adds their reductions to `work`. The places in `work` and in the
// round's contributions then refer to the new layout.
//
// The new buffers come from `pool`, and keep `charge` alive, which must pay for them.
absl::Status AddRowResults(Round& round, double total_weight, const BufferPool& pool,
                           const std::shared_ptr<void>& charge, Round::Work& work, Bundle& result);

}  // namespace gradwire::server
