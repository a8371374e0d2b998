#include "server/reduce/training/settings.h"

#include <algorithm>
#include <limits>

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/round/guards.h"
#include "server/reduce/round/quorum.h"

namespace gradwire::server {
namespace {

// Kernels take their settings as float32.
constexpr double kLargest = std::numeric_limits<float>::max();

absl::Status NotNegative(std::string_view name, double value) {
  if (value >= 0 && value <= kLargest) return absl::OkStatus();
  return Error(Reason::kInvalidRequest, name, " is ", value,
               ": it must be finite and not negative");
}

absl::Status Fraction(std::string_view name, double value) {
  if (value >= 0 && value < 1) return absl::OkStatus();
  return Error(Reason::kInvalidRequest, name, " is ", value,
               ": it must be at least 0 and less than 1");
}

absl::Status Check(const Sgd& sgd) {
  GW_RETURN_IF_ERROR(NotNegative("momentum", sgd.momentum));
  if (sgd.nesterov && (sgd.momentum == 0 || sgd.dampening != 0)) {
    return Error(Reason::kInvalidRequest,
                 "nesterov needs a momentum above 0 and no dampening: change those settings, or "
                 "turn nesterov off");
  }
  return NotNegative("dampening", sgd.dampening);
}

template <typename AnyAdam>
  requires std::same_as<AnyAdam, Adam> || std::same_as<AnyAdam, AdamW>
absl::Status Check(const AnyAdam& adam) {
  GW_RETURN_IF_ERROR(Fraction("beta1", adam.beta1));
  GW_RETURN_IF_ERROR(Fraction("beta2", adam.beta2));
  return NotNegative("eps", adam.eps);
}

absl::Status Check(const RmsProp& rmsprop) {
  GW_RETURN_IF_ERROR(NotNegative("alpha", rmsprop.alpha));
  GW_RETURN_IF_ERROR(NotNegative("momentum", rmsprop.momentum));
  return NotNegative("eps", rmsprop.eps);
}

absl::Status Check(const Adagrad& adagrad) {
  GW_RETURN_IF_ERROR(NotNegative("lr_decay", adagrad.lr_decay));
  GW_RETURN_IF_ERROR(NotNegative("initial_accumulator_value", adagrad.initial_accumulator_value));
  return NotNegative("eps", adagrad.eps);
}

absl::Status CheckGroup(const ParameterGroup& group) {
  if (!group.learning_rate) return Error(Reason::kInvalidRequest, "set its learning_rate");
  GW_RETURN_IF_ERROR(NotNegative("learning_rate", *group.learning_rate));
  GW_RETURN_IF_ERROR(NotNegative("weight_decay", group.WeightDecayOrDefault()));
  return std::visit([](const auto& settings) { return Check(settings); }, group.algorithm);
}

absl::Status CheckGroups(const std::vector<ParameterGroup>& groups) {
  for (size_t i = 0; i < groups.size(); ++i) {
    if (const absl::Status status = CheckGroup(groups[i]); !status.ok()) {
      return Error(Reason::kInvalidRequest, "parameter group ", i, " (",
                   NameOf(groups[i].algorithm), "): ", status.message());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSparseSteps(const Training& training) {
  if (training.steps_on_workers()) {
    return Error(
        Reason::kInvalidRequest,
        "sparse_steps is for the server's optimizer, and these workers step for themselves: "
        "leave it out");
  }
  if (!training.round.overlap) return absl::OkStatus();
  return Error(Reason::kInvalidRequest,
               "topk (sparse_steps) replies only after the whole step, so overlap has nothing to "
               "hide: leave one out");
}

absl::Status CheckWorkerTraining(const Training& training) {
  GW_RETURN_IF_ERROR(CheckLabel("worker_optimizer", training.worker_optimizer));
  if (!training.groups.empty() || training.max_staleness.value_or(0) > 0) {
    return Error(
        Reason::kInvalidRequest,
        "workers that step for themselves keep their own parameter groups, and all take the "
        "same steps: leave out groups and max_staleness");
  }
  GW_RETURN_IF_ERROR(NotNegative("clip_norm", training.clip_norm));
  return CheckPolicy(training.round);
}

}  // namespace

absl::Status CheckTraining(const Training& training) {
  if (training.steps_on_workers() && training.fragments > 1) {
    return Error(Reason::kInvalidRequest,
                 "fragments need an optimizer that the server steps: use one that it has, such as "
                 "SGD with Nesterov momentum, or leave out fragments");
  }
  if (training.sparse_steps) GW_RETURN_IF_ERROR(CheckSparseSteps(training));
  GW_RETURN_IF_ERROR(CheckGuards(training.round));
  if (training.sparse_steps && IsRobust(training.round)) {
    return Error(Reason::kInvalidRequest, "a ", NameOf(training.round.combine),
                 " of topk contributions would be zero wherever most workers sent nothing: use "
                 "another compression, or max_norm");
  }
  if (training.steps_on_workers()) return CheckWorkerTraining(training);
  if (training.groups.empty()) {
    return Error(Reason::kInvalidRequest,
                 "training needs at least one parameter group: add one with all_remaining and a "
                 "learning_rate");
  }
  if (training.groups.size() > kMaxParameterGroups) {
    return Error(Reason::kLimitExceeded, "there are ", training.groups.size(),
                 " parameter groups: merge them into at most ", kMaxParameterGroups);
  }
  if (std::ranges::count(training.groups, true, &ParameterGroup::all_remaining) > 1) {
    return Error(Reason::kInvalidRequest,
                 "only one parameter group may set all_remaining: list the others' names");
  }
  GW_RETURN_IF_ERROR(CheckGroups(training.groups));
  GW_RETURN_IF_ERROR(NotNegative("clip_norm", training.clip_norm));
  if (training.clip_norm > 0 && training.round.overlap) {
    return Error(Reason::kInvalidRequest,
                 "clip_norm needs the whole gradient before any of it is stepped, and overlap does "
                 "not wait for that: leave one out, or clip on each worker");
  }
  return CheckPolicy(training.round);
}

absl::Status CheckShardTraining(const Training& training, size_t members) {
  if (training.steps_on_workers()) return absl::OkStatus();
  if (training.clip_norm > 0) {
    return Error(Reason::kInvalidRequest,
                 "clip_norm needs the whole gradient, and a shard has only a part: clip on each "
                 "worker, or use one server");
  }
  if (training.max_staleness.value_or(0) > 0 || (training.round.size == 1 && members > 1)) {
    return Error(Reason::kInvalidRequest,
                 "each shard would apply asynchronous rounds in a different order: set the round's "
                 "size to the number of workers and leave out max_staleness, or use one server");
  }
  return absl::OkStatus();
}

absl::Status CheckStepSettings(const std::vector<ParameterGroup>& sent,
                               const std::vector<ParameterGroup>& configured) {
  if (sent.empty()) return absl::OkStatus();
  if (sent.size() != configured.size()) {
    return Error(Reason::kInvalidRequest, "the step has settings for ", sent.size(),
                 " parameter groups and the model has ", configured.size(), ": send all or none");
  }
  for (size_t i = 0; i < sent.size(); ++i) {
    if (!sent[i].names.empty() || sent[i].all_remaining ||
        sent[i].algorithm.index() != configured[i].algorithm.index()) {
      return Error(Reason::kInvalidRequest, "a step's parameter group ", i, " must be ",
                   NameOf(configured[i].algorithm),
                   " and name no tensors: to change either, call Reduce.Configure with replace");
    }
  }
  return CheckGroups(sent);
}

}  // namespace gradwire::server
