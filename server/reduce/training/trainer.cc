#include "server/reduce/training/trainer.h"

#include <algorithm>

#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/provisional_step.h"
#include "server/reduce/training/settings.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

Trainer::Trainer(Environment& environment, std::shared_ptr<Model> model,
                 std::shared_ptr<Roster> roster, size_t max_tensors)
    : environment_(environment),
      model_(std::move(model)),
      roster_(std::move(roster)),
      max_tensors_(max_tensors),
      staging_(environment.memory.NewAccount()),
      stepper_(std::make_unique<Stepper>(environment, *model_, staging_)) {}

Future<absl::StatusOr<ConfigureResult>> Trainer::Configure(const Training& training, bool replace) {
  return WithLock<ConfigureResult>(
      [=, this](const Hold&) -> Work<ConfigureResult> { co_return Adopt(training, replace); });
}

Future<absl::StatusOr<ModelStatus>> Trainer::Describe() {
  Future<absl::StatusOr<ModelStatus>> future;
  if (!status_cache_.Ask(future.promise())) LockAndDescribe(shared_from_this());
  return future;
}

std::optional<ModelStatus> Trainer::QuickStatus() const {
  const SnapshotPtr current = model_->current();
  if (!current) return std::nullopt;
  ModelStatus status = StatusAt(*current);
  status.closed_rounds -= restored_rounds_;
  if (round_is_open_)
    status.open_round = {.age = environment_.now().steady - round_opened_at_.load()};
  return status;
}

Detached Trainer::LockAndDescribe(Self /*self*/) {
  const AsyncMutex::Guard guard = co_await model_->state_mutex().Lock();
  if (model_->deleted()) co_return status_cache_.Answer(ModelNotFound(model_->name()));
  ModelStatus status = StatusLocked();
  if (const std::shared_ptr<const Workers> workers = this->workers()) {
    const auto group = co_await Await(workers->group->Describe(), environment_.executor);
    if (group.ok()) status.open_round = group->oldest_open_round;
  }
  status_cache_.Answer(std::move(status));
}

ModelStatus Trainer::StatusAt(const Snapshot& current) const {
  History::Latest latest = history_->latest();
  const std::set<std::string> evicted = roster_->evictions().workers;
  return {.model = current.info,
          .configured = configured_,
          .members = NamesOf(*roster_->members()),
          .closed_rounds = history_->last_number(),
          .metrics = std::move(latest.metrics),
          .gradient_norm = latest.gradient_norm,
          .held_versions = model_->RetiredNumbers(),
          .subscribers = model_->readers().Subscribers(environment_.now().wall),
          .evicted = {evicted.begin(), evicted.end()}};
}

ModelStatus Trainer::StatusLocked() const {
  ModelStatus status = StatusAt(*model_->current());
  if (round_) status.open_round = round_->Describe(environment_.now().steady);
  return status;
}

absl::StatusOr<ConfigureResult> Trainer::Adopt(Training training, bool replace) {
  const SnapshotPtr current = model_->current();
  GW_RETURN_IF_ERROR(CheckTraining(training));
  if (NamesShard(model_->name()))
    GW_RETURN_IF_ERROR(CheckShardTraining(training, roster_->members()->size()));
  GW_ASSIGN_OR_RETURN(Plan plan,
                      Plan::Make(std::move(training), current->bundle->contents().layout));
  if (plan_ && !replace) {
    const Plan& in_force = next_plan_ ? *next_plan_ : *plan_;
    if (const std::string conflict = in_force.ConflictWith(plan); !conflict.empty()) {
      return Error(
          Reason::kSettingsConflict, "model ", Quoted(model_->name()),
          " is configured already, and ", conflict,
          ": use the same settings, or set replace to change them (in Python, size is workers)");
    }
    return ConfigureResult{current->info, in_force.training};
  }
  const bool changes_hands =
      plan_ && plan_->training.worker_optimizer != plan.training.worker_optimizer;
  if (changes_hands && (round_ || (workers() && workers()->group->in_use()))) {
    return Error(Reason::kSettingsConflict, "model ", Quoted(model_->name()),
                 " is in a round with ", plan_->DescribeOptimizer(),
                 ": stop its workers, and then change the optimizer");
  }
  ConfigureResult result{current->info, plan.training};
  GW_RETURN_IF_ERROR(Install(std::move(plan)));
  if (changes_hands) worker_state_ = {std::make_shared<Layout>()};
  return result;
}

absl::Status Trainer::Install(Plan plan) {
  const SnapshotPtr current = model_->current();
  const Stepper::Needs before = stepper_->reserved();
  const Stepper::Needs needs = stepper_->NeedsOf(plan, *current);
  GW_RETURN_IF_ERROR(stepper_->Reserve(round_ ? needs.Max(before) : needs));
  if (!round_) {
    stepper_->NoteNewPlan();
    if (absl::Status status = stepper_->Prepare(plan); !status.ok()) {
      stepper_->Reserve(before).IgnoreError();
      return status;
    }
  }
  spdlog::info("model {}: training with {}; rounds have {}", model_->name(),
               plan.DescribeOptimizer(), FormatPolicy(plan.training.round));
  (round_ ? next_plan_ : plan_) = std::make_unique<Plan>(std::move(plan));
  if (!round_) FollowPlan(*current);
  model_->SetObserver(weak_from_this());
  model_->NoteChange();
  configured_ = true;
  return absl::OkStatus();
}

absl::Status Trainer::AdoptStepSettings(const std::vector<ParameterGroup>& groups) {
  const auto swap_in = [&](std::vector<ParameterGroup>& others) {
    for (size_t i = 0; i < others.size(); ++i) {
      ParameterGroup& ours = plan_->training.groups[i];
      others[i].names = std::move(ours.names);
      others[i].all_remaining = ours.all_remaining;
      std::swap(ours, others[i]);
    }
  };
  std::vector<ParameterGroup> others = groups;
  swap_in(others);
  if (std::ranges::equal(others, groups, {}, &ParameterGroup::algorithm,
                         &ParameterGroup::algorithm)) {
    return absl::OkStatus();
  }
  // New settings can need additional state, as when momentum is turned on.
  stepper_->NoteNewPlan();
  const Stepper::Needs needs = stepper_->NeedsOf(*plan_, *model_->current());
  absl::Status status = stepper_->Reserve(needs.Max(stepper_->reserved()));
  if (!status.ok()) swap_in(others);
  return status;
}

void Trainer::FollowPlan(const Snapshot& snapshot) {
  overlaps_ = plan_->training.round.overlap;
  bounds_norms_ = plan_->training.round.max_norm > 0;
  changes_.Follow(*plan_, snapshot);
  FollowWorkerPlan(snapshot);
}

absl::Status Trainer::OnDraft(const Snapshot& next, Reserve reserve) {
  auto plan = std::make_unique<Plan>(
      (next_plan_ ? next_plan_ : plan_)->For(next.bundle->contents().layout));
  const Stepper::Needs needs = stepper_->NeedsOf(*plan, next);
  needs_before_draft_ = stepper_->reserved();
  absl::Status status = stepper_->Reserve(
      needs.Max(needs_before_draft_), [&](uint64_t /*most*/) { return reserve(needs.version); });
  draft_plan_ = std::move(plan);
  if (!status.ok()) OnDiscard();
  return status;
}

void Trainer::OnDiscard() {
  draft_plan_.reset();
  if (const std::shared_ptr<const Workers> workers = this->workers()) workers->run->CancelRestart();
  stepper_->Reserve(needs_before_draft_).IgnoreError();
}

void Trainer::OnPush(const SnapshotPtr& next, const Layout& pushed) {
  // The push's checkpoint omitted any optimizer state whose type or algorithm changes, so the model
  // must be saved again.
  if (next_plan_ || plan_->layout != draft_plan_->layout) model_->NoteChange();
  plan_ = std::move(draft_plan_);
  next_plan_.reset();
  stepper_->Reserve(stepper_->NeedsOf(*plan_, *next)).IgnoreError();
  stepper_->NotePush(pushed, *next);
  changes_ = {};
  pushed_since_worker_state_ = plan_->training.steps_on_workers();
  FollowPlan(*next);
  if (!round_) return;

  if (round_->provisional()) {
    round_->Fail(Withdrawn("a new version was pushed"));
    return EndRound();
  }
  round_->DropTensors();
  for (const Round::Seat& seat : round_->seats()) LogRefusal(seat.contribution, Outcome::kStale);
  round_->ForEachCaller([&](Caller& caller) {
    caller.disposition = {Outcome::kStale, absl::StrCat("version ", next->info.version.number,
                                                        " was pushed while the round was open")};
    caller.promise.Set(AnswerFor(caller, next, nullptr));
  });
  EndRound();
}

void Trainer::OnDelete() {
  if (round_) round_->Fail(ModelNotFound(model_->name()));
  next_plan_.reset();
  EndRound();
  roster_->events().ForgetRounds();
  roster_->SetEvictions({});
  if (const std::shared_ptr<const Workers> workers = this->workers())
    workers->group->Fail(ModelNotFound(model_->name()));
  worker_state_ = {};
  stepper_.reset();
  staging_->SetFloor(0, 0, "").IgnoreError();
}

}  // namespace gradwire::server
