// Runs the arithmetic of a closed round. A round with overlap closes while its contributions may
// still be uploading, so its arithmetic follows the uploads.
#pragma once

#include <functional>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// Applies `pass`, whose reduction i fills tensor `places[i]` of `output`: as the uploads arrive if
// the round has overlapped, and otherwise at once. Only the latter can scale the gradients.
Task<absl::Status> ApplyRound(Environment& environment, Round& round, RoundRecord& record,
                              Pass& pass, double gradient_scale,
                              const std::vector<uint32_t>& places, SharedBundle& output);

// Applies `pass`, whose reduction i is for place `places[i]` and fills tensor `outputs[i]` of
// `output`. Each slice waits until every contribution has either uploaded it or ended early. A
// contribution that misses some slices has its disposition updated, and is listed in
// `record.partial_workers`.
//
// `check`, unless it is null, is called with the number of finished slices before each wait or
// sweep. An error from it ends the pass.
Task<absl::Status> ApplyAsUploaded(Environment& environment, Round& round, RoundRecord& record,
                                   Pass& pass, const std::vector<uint32_t>& places,
                                   const std::vector<uint32_t>& outputs, SharedBundle& output,
                                   std::function<absl::Status(size_t)> check);

}  // namespace gradwire::server
