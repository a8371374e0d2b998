// Runs the arithmetic of a round with overlap, which closes while its contributions may still be
// uploading. Stepper and Group call it.
#pragma once

#include <functional>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// What a provisional round does differently.
struct ProvisionalTerms {
  // The tensor of the output that each reduction fills.
  std::vector<uint32_t> outputs;
  // Called with the number of finished slices before each wait or sweep. An error ends the pass.
  std::function<absl::Status(size_t)> check;
};

// Applies `pass`, whose reduction i fills tensor `places[i]` of `output`. Unlike in ApplyInto, each
// slice waits until every contribution has either uploaded it or ended early. A contribution that
// misses some slices has its disposition updated, and is listed in `record.partial_workers`.
Task<absl::Status> ApplyAsUploaded(Environment& environment, Round& round, RoundRecord& record,
                                   Pass& pass, const std::vector<uint32_t>& places,
                                   SharedBundle& output,
                                   const ProvisionalTerms* provisional = nullptr);

}  // namespace gradwire::server
