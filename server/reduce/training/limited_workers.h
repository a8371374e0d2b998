// The rules for a worker that may only contribute, as its token can say. Such a worker changes a
// model only through its gradients and buffers, and has one seat in each round.
#pragma once

#include <vector>

#include "server/reduce/round/round.h"

namespace gradwire::server {

// Takes away the contribution's say in the optimizer's settings. Fails if it has writes.
absl::Status LimitContribution(Contribution& contribution);

// Tells the callers of a closed round if it is not stepped at the learning rates that they sent. A
// scheduler that has no effect would otherwise go unnoticed.
void ExplainUnheededRates(Round& round, const std::vector<ParameterGroup>& in_force);

}  // namespace gradwire::server
