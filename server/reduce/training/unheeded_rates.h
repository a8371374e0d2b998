// Tells a worker when its round is not stepped at the learning rates that it sent. A rate or a
// scheduler that has no effect would otherwise go unnoticed.
#pragma once

#include <vector>

#include "server/reduce/round/round.h"

namespace gradwire::server {

// Gives such callers of a closed round a reason. `chosen` is the contribution whose settings the
// round adopted, or null if it kept the old ones.
void ExplainUnheededRates(Round& round, const std::vector<ParameterGroup>& in_force,
                          const Contribution* chosen);

}  // namespace gradwire::server
