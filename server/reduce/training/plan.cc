#include "server/reduce/training/plan.h"

#include <algorithm>

#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/round/quorum.h"

namespace gradwire::server {
namespace {

bool CanBeStepped(const TensorSpec& spec) {
  return IsFloatOrComplex(spec.dtype) && !spec.is_buffer;
}

using Assignments = std::vector<std::optional<uint32_t>>;

absl::Status Assign(const Layout& layout, const std::string& name, uint32_t group,
                    Assignments& groups) {
  const std::optional<uint32_t> index = layout.Find(name);
  if (!index) {
    return Error(Reason::kTensorMismatch, "parameter group ", group, " names ", Quoted(name),
                 ", which the model lacks", layout.SuggestName(name),
                 ". Leave it out, or push a model that has it");
  }
  const Layout::Entry& entry = layout[*index];
  if (!CanBeStepped(entry.spec)) {
    return Error(Reason::kTensorMismatch, "parameter group ", group, " names ", Quoted(name),
                 ", which is ", entry.spec.is_buffer ? "a buffer" : NameOf(entry.spec.dtype),
                 " and cannot be stepped: leave it out");
  }
  if (groups[entry.owner].value_or(group) != group) {
    return Error(Reason::kInvalidRequest, Quoted(name),
                 ", or a tensor tied to it, is in more than one parameter group: keep it in one");
  }
  groups[entry.owner] = group;
  return absl::OkStatus();
}

// Fills in `plan.parameters` and `plan.parameter_of`.
absl::Status Resolve(Plan& plan, bool stop_at_fault) {
  const Layout& layout = *plan.layout;
  Assignments groups(layout.size());
  std::optional<uint32_t> rest;
  for (uint32_t group = 0; group < plan.training.groups.size(); ++group) {
    if (plan.training.groups[group].all_remaining) rest = group;
    for (const std::string& name : plan.training.groups[group].names) {
      // Skip unknown names here, because Assign would spend time on a spelling suggestion for an
      // error that nobody reads.
      if (!stop_at_fault && !layout.Find(name)) continue;
      absl::Status status = Assign(layout, name, group, groups);
      if (stop_at_fault && !status.ok()) return status;
    }
  }
  plan.parameter_of.resize(layout.size());
  for (uint32_t tensor = 0; tensor < layout.size(); ++tensor) {
    if (layout[tensor].is_alias() || !CanBeStepped(layout[tensor].spec)) continue;
    if (const std::optional<uint32_t> group = groups[tensor] ? groups[tensor] : rest) {
      plan.parameter_of[tensor] = plan.parameters.size();
      plan.parameters.push_back({tensor, *group});
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Plan> Plan::Make(Training training, std::shared_ptr<const Layout> layout) {
  Plan plan{std::move(training), std::move(layout)};
  if (absl::Status status = Resolve(plan, /*stop_at_fault=*/true); !status.ok()) return status;
  if (!plan.training.steps_on_workers() &&
      std::ranges::all_of(plan.training.groups, [](const ParameterGroup& group) {
        return group.names.empty() && !group.all_remaining;
      })) {
    return Error(Reason::kInvalidRequest,
                 "no parameter group holds a tensor: list their names, or set all_remaining");
  }
  return plan;
}

Plan Plan::For(std::shared_ptr<const Layout> pushed) const {
  Plan plan{training, std::move(pushed)};
  Resolve(plan, /*stop_at_fault=*/false).IgnoreError();
  return plan;
}

const Algorithm* Plan::AlgorithmOf(uint32_t tensor) const {
  const std::optional<size_t> parameter = ParameterOf(tensor);
  return parameter ? &training.groups[parameters[*parameter].group].algorithm : nullptr;
}

bool Plan::Changes(uint32_t tensor) const {
  const Layout::Entry& entry = (*layout)[tensor];
  return entry.spec.is_buffer ? IsReducible(entry.spec.dtype)
                              : ParameterOf(entry.owner).has_value();
}

std::string Plan::DescribeOptimizer() const {
  if (training.steps_on_workers()) return Printable(training.worker_optimizer) + " on the workers";
  return absl::StrCat(NameOf(training.groups[0].algorithm), " on the server");
}

std::string Plan::ConflictWith(const Plan& other) const {
  if (training.worker_optimizer != other.training.worker_optimizer)
    return absl::StrCat("it is stepped by ", DescribeOptimizer(), ", not by ",
                        other.DescribeOptimizer());
  if (!SamePolicy(training.round, other.training.round)) {
    return absl::StrCat("its rounds have ", FormatPolicy(training.round), ", not ",
                        FormatPolicy(other.training.round));
  }
  if (const auto ours = std::max(training.fragments, 1U),
      theirs = std::max(other.training.fragments, 1U);
      ours != theirs)
    return absl::StrCat("it has fragments=", ours, ", not ", theirs);
  if (training.sparse_steps != other.training.sparse_steps) {
    return training.sparse_steps ? "its steps are sparse, as topk makes them"
                                 : "its steps are not sparse, as topk would make them";
  }
  if (training.groups.size() != other.training.groups.size() || parameters != other.parameters) {
    return "its tensors are in other parameter groups";
  }
  for (size_t i = 0; i < training.groups.size(); ++i) {
    const Algorithm& ours = training.groups[i].algorithm;
    const Algorithm& theirs = other.training.groups[i].algorithm;
    if (ours.index() != theirs.index()) {
      return absl::StrCat("its parameter group ", i, " uses ", NameOf(ours), ", not ",
                          NameOf(theirs));
    }
  }
  return "";
}

}  // namespace gradwire::server
