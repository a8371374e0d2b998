// The rules for a worker that may only contribute, as its token can say. Such a worker changes a
// model only through its gradients and buffers, and has one seat in each round.
#pragma once

#include "server/reduce/upload/contribution.h"

namespace gradwire::server {

// Takes away the contribution's say in the optimizer's settings. Fails if it has writes.
absl::Status LimitContribution(Contribution& contribution);

}  // namespace gradwire::server
