#include <torch/nn/module.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <unordered_map>

#include "client/torch/host_tensors.h"
#include "common/base/status_macros.h"
#include "gradwire/torch.h"

namespace gradwire {
namespace {

using internal::HostTensors;
namespace optim = torch::optim;

template <typename AnyAdam, typename Options>
AnyAdam AdamOf(const Options& options) {
  return {std::get<0>(options.betas()), std::get<1>(options.betas()), options.eps(),
          options.amsgrad()};
}

absl::StatusOr<ParameterGroup> SettingsOf(const optim::OptimizerOptions& options) {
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
               "average the gradients with AllReduce and step it on each worker");
}

absl::StatusOr<std::vector<ParameterGroup>> SettingsOf(const optim::Optimizer& optimizer) {
  std::vector<ParameterGroup> groups;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    GW_ASSIGN_OR_RETURN(groups.emplace_back(), SettingsOf(group.options()));
  }
  return groups;
}

// Puts the optimizer's parameters in `groups` by name, and returns each of them once.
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
                     " holds a tensor that is no parameter of the module: register it there");
      }
      // Module::parameters() lists a tied tensor once for each of its names.
      if (const NamedTensor* named = std::exchange(found->second, nullptr)) {
        groups[i].names.push_back(named->name);
        parameters.push_back(*named);
      }
    }
  }
  // So that a model of any size fits one message.
  if (!groups.empty() && parameters.size() == unclaimed.size()) {
    ParameterGroup& largest = *std::ranges::max_element(
        groups, {}, [](const ParameterGroup& group) { return group.names.size(); });
    largest.names.clear();
    largest.all_remaining = true;
  }
  return parameters;
}

}  // namespace

NamedTensors StateOf(const torch::nn::Module& module) {
  NamedTensors state;
  for (const auto& item : module.named_parameters()) state.push_back({item.key(), item.value()});
  for (const auto& item : module.named_buffers()) state.push_back({item.key(), item.value(), true});
  return state;
}

struct TorchOptimizer::State {
  const optim::Optimizer& local;
  NamedTensors parameters;
  HostTensors weights;
  Optimizer remote;
};

absl::StatusOr<TorchOptimizer> TorchOptimizer::Create(const Client& client, std::string_view model,
                                                      torch::nn::Module& module,
                                                      torch::optim::Optimizer& optimizer,
                                                      OptimizerOptions options) {
  if (!options.training.groups.empty()) {
    return Error(Reason::kInvalidRequest,
                 "parameter groups come from the torch optimizer: leave training.groups empty");
  }
  const NamedTensors state = StateOf(module);
  GW_ASSIGN_OR_RETURN(options.training.groups, SettingsOf(optimizer));
  GW_ASSIGN_OR_RETURN(NamedTensors parameters,
                      NameParameters(optimizer, state, options.training.groups));
  GW_ASSIGN_OR_RETURN(HostTensors weights, HostTensors::Of(state));
  GW_ASSIGN_OR_RETURN(Optimizer remote, client.NewOptimizer(model, weights.targets(), options));
  weights.WriteBack();
  return TorchOptimizer(std::make_unique<State>(
      State{optimizer, std::move(parameters), std::move(weights), std::move(remote)}));
}

TorchOptimizer::TorchOptimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
TorchOptimizer::TorchOptimizer(TorchOptimizer&&) noexcept = default;
TorchOptimizer& TorchOptimizer::operator=(TorchOptimizer&&) noexcept = default;
TorchOptimizer::~TorchOptimizer() = default;

absl::StatusOr<StepResult> TorchOptimizer::Step(StepOptions options) {
  GW_RETURN_IF_ERROR(state_->weights.CheckInPlace());
  NamedTensors gradients;
  for (const NamedTensor& parameter : state_->parameters) {
    const at::Tensor& gradient = parameter.tensor.grad();
    if (gradient.defined()) gradients.push_back({parameter.name, gradient});
  }
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(gradients, /*find_ties=*/false));
  if (options.groups.empty()) {
    GW_ASSIGN_OR_RETURN(options.groups, SettingsOf(state_->local));
  }
  state_->weights.ReadBuffers();
  GW_ASSIGN_OR_RETURN(StepResult result, state_->remote.Step(host.sources(), options));
  if (version() == result.model.version) state_->weights.WriteBack();
  return result;
}

absl::StatusOr<bool> TorchOptimizer::Pull(Seconds wait) {
  GW_RETURN_IF_ERROR(state_->weights.CheckInPlace());
  GW_ASSIGN_OR_RETURN(const bool changed, state_->remote.Pull(wait));
  if (changed) state_->weights.WriteBack();
  return changed;
}

const Version& TorchOptimizer::version() const { return state_->remote.version(); }
uint64_t TorchOptimizer::steps() const { return state_->remote.steps(); }
std::vector<std::string> TorchOptimizer::members() const { return state_->remote.members(); }

}  // namespace gradwire
