// The gRPC settings that both ends share.
#pragma once

#include <utility>
#include <vector>

#include "gradwire/model.h"

namespace gradwire::wire {

// Channel arguments for speed and for noticing a dead peer, which is pinged every `keepalive` and
// has as long again to answer.
std::vector<std::pair<const char*, int>> TransportArguments(Seconds keepalive);

}  // namespace gradwire::wire
