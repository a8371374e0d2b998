#pragma once

#include <memory>
#include <span>
#include <vector>

#include "server/aggregator/device.h"
#include "server/aggregator/parameter_state.h"

namespace gradwire::server {

// `device`, `states` and `training` must outlive the pass. With clipping, Measure keeps its sums
// on the device for Apply.
std::unique_ptr<Pass> NewTorchPass(Device& device, std::vector<Reduction> reductions,
                                   std::span<ParameterState> states, const Training& training);

}  // namespace gradwire::server
