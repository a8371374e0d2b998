// Converts a torch::optim optimizer's settings to the server's parameter groups. Used by
// TorchOptimizer.
#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

#include "gradwire/torch.h"

namespace gradwire::internal {

// Returns the current settings of each parameter group, with no names. Fails if the server lacks
// the algorithm.
absl::StatusOr<std::vector<ParameterGroup>> SettingsOf(const torch::optim::Optimizer& optimizer);

// Adds the name of each of the optimizer's parameters to its group in `groups`. Returns those
// parameters, each listed once.
absl::StatusOr<NamedTensors> NameParameters(const torch::optim::Optimizer& optimizer,
                                            const NamedTensors& state,
                                            std::vector<ParameterGroup>& groups);

}  // namespace gradwire::internal
