#include "client/torch/torch_settings.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "common/base/status_macros.h"

namespace gradwire::internal {
namespace {

namespace optim = torch::optim;

template <typename AnyAdam, typename Options>
AnyAdam AdamOf(const Options& options) {
  return {std::get<0>(options.betas()), std::get<1>(options.betas()), options.eps(),
          options.amsgrad()};
}

absl::StatusOr<ParameterGroup> SettingsOfGroup(const optim::OptimizerOptions& options) {
  const auto with = [&](Algorithm algorithm, const auto& typed) {
    return ParameterGroup{
        .algorithm = algorithm, .learning_rate = typed.lr(), .weight_decay = typed.weight_decay()};
  };
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
    return with(Sgd{sgd->momentum(), sgd->dampening(), sgd->nesterov()}, *sgd);
  }
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) {
    return with(AdamOf<Adam>(*adam), *adam);
  }
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options)) {
    return with(AdamOf<AdamW>(*adamw), *adamw);
  }
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    return with(RmsProp{rms->alpha(), rms->eps(), rms->momentum(), rms->centered()}, *rms);
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(&options)) {
    return with(Adagrad{adagrad->lr_decay(), adagrad->initial_accumulator_value(), adagrad->eps()},
                *adagrad);
  }
  return Error(Reason::kInvalidRequest,
               "the server runs SGD, Adam, AdamW, RMSprop and Adagrad: for another optimizer, "
               "use Client::NewWorkerOptimizer");
}

}  // namespace

absl::StatusOr<std::vector<ParameterGroup>> SettingsOf(const optim::Optimizer& optimizer) {
  std::vector<ParameterGroup> groups;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    GW_ASSIGN_OR_RETURN(groups.emplace_back(), SettingsOfGroup(group.options()));
    // LibTorch takes initial_accumulator_value from the optimizer's defaults, and ignores a group's
    // own value.
    auto* adagrad = std::get_if<Adagrad>(&groups.back().algorithm);
    const auto* defaults = dynamic_cast<const optim::AdagradOptions*>(&optimizer.defaults());
    if (adagrad != nullptr && defaults != nullptr)
      adagrad->initial_accumulator_value = defaults->initial_accumulator_value();
  }
  return groups;
}

absl::StatusOr<NamedTensors> NameParameters(const optim::Optimizer& optimizer,
                                            const NamedTensors& state,
                                            std::vector<ParameterGroup>& groups) {
  std::unordered_map<const void*, const NamedTensor*> unclaimed;
  for (const NamedTensor& named : state) {
    if (!named.is_buffer) unclaimed.emplace(named.tensor.unsafeGetTensorImpl(), &named);
  }
  NamedTensors parameters;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const at::Tensor& parameter : optimizer.param_groups()[i].params()) {
      const auto found = unclaimed.find(parameter.unsafeGetTensorImpl());
      if (found == unclaimed.end()) {
        return Error(Reason::kInvalidRequest, "parameter group ", i,
                     " holds a tensor that is not a parameter of the module: register it there");
      }
      // Module::parameters() lists a tied tensor once for each of its names.
      if (const NamedTensor* named = std::exchange(found->second, nullptr)) {
        groups[i].names.push_back(named->name);
        parameters.push_back(*named);
      }
    }
  }
  // If the optimizer covers every parameter, send the largest group as "all remaining" instead of
  // by name, so that the settings of a very large model still fit in one message.
  if (!groups.empty() && parameters.size() == unclaimed.size()) {
    ParameterGroup& largest = *std::ranges::max_element(
        groups, {}, [](const ParameterGroup& group) { return group.names.size(); });
    largest.names.clear();
    largest.all_remaining = true;
  }
  return parameters;
}

}  // namespace gradwire::internal
