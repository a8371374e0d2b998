// Implements TorchOptimizer and StateOf from gradwire/torch.h. TorchOptimizer keeps a module and
// its torch::optim optimizer in line with the run, and delegates the training to
// gradwire::Optimizer.
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <unordered_set>

#include "absl/synchronization/mutex.h"
#include "client/torch/host_tensors.h"
#include "client/torch/torch_schedule.h"
#include "client/torch/torch_settings.h"
#include "client/torch/torch_state.h"
#include "common/base/status_macros.h"
#include "gradwire/torch.h"

namespace gradwire {
namespace {

using internal::HostTensors;
namespace optim = torch::optim;

// A process-wide registry of the parameters that TorchOptimizers step. It is needed because several
// optimizers may share one module.
class SteppedParameters {
 public:
  // Registers `parameters` until the returned handle is destroyed.
  static std::shared_ptr<void> Add(const NamedTensors& parameters) {
    SteppedParameters& all = Get();
    absl::MutexLock lock(all.mutex_);
    for (const NamedTensor& each : parameters)
      all.tensors_.insert(each.tensor.unsafeGetTensorImpl());
    return {nullptr, [&all, parameters](void*) {
              absl::MutexLock leaving(all.mutex_);
              for (const NamedTensor& each : parameters)
                all.tensors_.erase(all.tensors_.find(each.tensor.unsafeGetTensorImpl()));
            }};
  }

  static bool Has(const at::Tensor& tensor) {
    SteppedParameters& all = Get();
    absl::MutexLock lock(all.mutex_);
    return all.tensors_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  static SteppedParameters& Get() {
    static auto* all = new SteppedParameters;
    return *all;
  }

  absl::Mutex mutex_;
  std::unordered_multiset<const void*> tensors_ ABSL_GUARDED_BY(mutex_);
};

bool Holds(const NamedTensors& tensors, const at::Tensor& tensor) {
  return std::ranges::any_of(tensors,
                             [&](const NamedTensor& each) { return each.tensor.is_same(tensor); });
}

bool Equal(const NamedTensors& a, const NamedTensors& b) {
  return std::ranges::equal(a, b, [](const NamedTensor& x, const NamedTensor& y) {
    // torch::load may have put the optimizer's state on another device.
    return x.name == y.name && x.tensor.equal(y.tensor.to(x.tensor.device()));
  });
}

}  // namespace

NamedTensors StateOf(const torch::nn::Module& module) {
  NamedTensors state;
  for (const auto& item : module.named_parameters()) state.push_back({item.key(), item.value()});
  for (const auto& item : module.named_buffers()) state.push_back({item.key(), item.value(), true});
  return state;
}

struct TorchOptimizer::State {
  ~State() { weights.Read().IgnoreError(); }

  // Sends the server any checkpoint that the program has loaded into the module or the optimizer.
  // Returns false if other workers are already training and the module got their weights instead.
  // Create passes `weights_are_its_own`, because it cannot detect an earlier load of the module.
  absl::StatusOr<bool> Commit(bool weights_are_its_own = false);

  optim::Optimizer& local;
  NamedTensors parameters;
  HostTensors weights;
  Optimizer remote;
  internal::TorchSchedule schedule{local};
  const std::shared_ptr<void> stepped = SteppedParameters::Add(parameters);
  bool starting = true;
  // True if the local schedule must be set from the server's record before the next step.
  bool moved = true;
  // A copy of the state that FetchState put in the local optimizer. Commit compares against it to
  // detect a loaded checkpoint.
  NamedTensors fetched;
};

absl::StatusOr<bool> TorchOptimizer::State::Commit(bool weights_are_its_own) {
  GW_ASSIGN_OR_RETURN(const bool weights_loaded, weights.Read());
  const internal::LocalState state = internal::ReadState(local, parameters);
  const bool state_loaded = !Equal(state.tensors, fetched);
  if (state_loaded && starting && !weights_loaded && !weights_are_its_own && remote.steps() > 0 &&
      state.steps != remote.steps()) {
    return Error(Reason::kSettingsConflict,
                 "the optimizer was loaded after Create and the module "
                 "was not, so the module has the server's weights of step ",
                 remote.steps(), ": load both before Create, or both after it");
  }
  bool kept = true;
  // Weights that are loaded in the middle of a run, without optimizer state, need no restore. The
  // next step sends them like any other change to the weights.
  if (state_loaded || (weights_loaded && starting)) {
    GW_ASSIGN_OR_RETURN(const HostTensors host,
                        HostTensors::Of(state.tensors, /*find_ties=*/false));
    const uint64_t otherwise = weights_loaded || weights_are_its_own ? 0 : remote.steps();
    GW_ASSIGN_OR_RETURN(kept, remote.Restore(host.sources(), state.steps.value_or(otherwise)));
    weights.WriteBack();
    moved = !kept;
    // If the checkpoint was refused, its learning rates must give way to the server's too.
    starting &= kept;
  }
  local.state().clear();
  fetched.clear();
  return kept;
}

absl::StatusOr<TorchOptimizer> TorchOptimizer::Create(const Client& client, std::string_view model,
                                                      torch::nn::Module& module,
                                                      torch::optim::Optimizer& optimizer,
                                                      OptimizerOptions options) {
  if (!options.training.groups.empty()) {
    return Error(Reason::kInvalidRequest,
                 "parameter groups come from the torch optimizer: leave training.groups empty");
  }
  const NamedTensors state = StateOf(module);
  GW_ASSIGN_OR_RETURN(options.training.groups, internal::SettingsOf(optimizer));
  GW_ASSIGN_OR_RETURN(NamedTensors parameters,
                      internal::NameParameters(optimizer, state, options.training.groups));
  GW_ASSIGN_OR_RETURN(HostTensors weights, HostTensors::Of(state));
  // NewOptimizer may overwrite the module with the server's weights. Save the tensors that must
  // survive that: a loaded checkpoint, and parameters that another optimizer steps.
  const bool resumes = !internal::ReadState(optimizer, parameters).tensors.empty();
  std::vector<std::pair<at::Tensor, at::Tensor>> kept;
  for (const NamedTensor& each : state) {
    if (resumes || (SteppedParameters::Has(each.tensor) && !Holds(parameters, each.tensor)))
      kept.emplace_back(
          each.tensor.detach(),
          each.tensor.detach().to(at::kCPU, each.tensor.scalar_type(), false, /*copy=*/true));
  }
  GW_ASSIGN_OR_RETURN(Optimizer remote, client.NewOptimizer(model, weights.targets(), options));
  weights.WriteBack();
  for (const auto& [tensor, values] : kept) tensor.copy_(values);
  std::unique_ptr<State> made(
      new State{optimizer, std::move(parameters), std::move(weights), std::move(remote)});
  GW_RETURN_IF_ERROR(made->Commit(/*weights_are_its_own=*/true).status());
  return TorchOptimizer(std::move(made));
}

TorchOptimizer::TorchOptimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
TorchOptimizer::TorchOptimizer(TorchOptimizer&&) noexcept = default;
TorchOptimizer& TorchOptimizer::operator=(TorchOptimizer&&) noexcept = default;
TorchOptimizer::~TorchOptimizer() = default;

absl::StatusOr<StepResult> TorchOptimizer::Step(StepOptions options) {
  State& state = *state_;
  GW_ASSIGN_OR_RETURN(const bool kept, state.Commit());
  if (!kept) {
    return StepResult{
        .outcome = Outcome::kStale,
        .reason =
            "the gradient was computed on weights that this worker loaded, but other workers are "
            "already training the model, so their weights were loaded instead",
        .model = {.version = version(), .steps = steps()}};
  }
  NamedTensors gradients;
  for (const NamedTensor& parameter : state.parameters) {
    const at::Tensor& gradient = parameter.tensor.grad();
    if (gradient.defined()) gradients.push_back({parameter.name, gradient});
  }
  GW_ASSIGN_OR_RETURN(const HostTensors host, HostTensors::Of(gradients, /*find_ties=*/false));
  if (options.groups.empty()) {
    if (std::exchange(state.moved, false))
      state.schedule.Follow(state.remote.schedule(), state.starting);
    options.schedule = state.schedule.ForStep();
    GW_ASSIGN_OR_RETURN(options.groups, internal::SettingsOf(state.local));
  }
  state.starting = false;
  const uint64_t before = steps();
  GW_ASSIGN_OR_RETURN(StepResult result, state.remote.Step(host.sources(), options));
  if (version() == result.model.version) state.weights.WriteBack();
  state.moved =
      steps() < before || (result.outcome == Outcome::kStale && state.schedule.follows_steps());
  return result;
}

absl::StatusOr<bool> TorchOptimizer::Pull(Seconds wait) {
  GW_RETURN_IF_ERROR(state_->Commit().status());
  const uint64_t before = steps();
  GW_ASSIGN_OR_RETURN(const bool changed, state_->remote.Pull(wait));
  if (changed) state_->weights.WriteBack();
  state_->moved |= steps() < before;
  return changed;
}

absl::Status TorchOptimizer::FetchState() {
  State& state = *state_;
  GW_RETURN_IF_ERROR(state.Commit().status());
  GW_ASSIGN_OR_RETURN(const std::vector<Tensor> tensors, state.remote.FetchState());
  state.weights.WriteBack();
  internal::FillState(state.local, state.parameters, tensors);
  state.fetched = internal::ReadState(state.local, state.parameters).tensors;
  for (NamedTensor& each : state.fetched) each.tensor = each.tensor.clone();
  return absl::OkStatus();
}

void TorchOptimizer::Follow(torch::optim::LRScheduler& scheduler) {
  state_->schedule.set_scheduler(scheduler);
}

const Version& TorchOptimizer::version() const { return state_->remote.version(); }
uint64_t TorchOptimizer::steps() const {
  // Send a checkpoint that was just loaded, so that its step count is returned. If sending fails,
  // the next step reports the error.
  if (!state_->local.state().empty() && state_->fetched.empty()) state_->Commit().IgnoreError();
  return state_->remote.steps();
}
std::vector<std::string> TorchOptimizer::members() const { return state_->remote.members(); }

}  // namespace gradwire
