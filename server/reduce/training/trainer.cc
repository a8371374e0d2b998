#include "server/reduce/training/trainer.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/limited_workers.h"
#include "server/reduce/training/provisional_step.h"
#include "server/reduce/training/settings.h"
#include "server/reduce/training/settings_vote.h"
#include "server/reduce/training/sparse_steps.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

namespace {

// How long the first round after a restart waits for the previous workers. The bundled clients try
// to reconnect at least once a second.
constexpr std::chrono::seconds kRejoinWithin{3};

}  // namespace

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

absl::StatusOr<Admission> Trainer::Admit(Contribution contribution, Caller caller) {
  GW_RETURN_IF_ERROR(CheckContributor(contribution.who));
  GW_RETURN_IF_ERROR(CheckSchedule(contribution.schedule));
  Admission admission{std::move(contribution), staging_.get()};
  admission.needs_own_copy = bounds_norms_;
  if (overlaps_)
    admission.overlap = {environment_.aggregator.slice_elements(), environment_.now().steady};
  if (const std::shared_ptr<const Match> match = last_match())
    admission.expected_layout = match->sent;
  admission.accept_specs = [self = shared_from_this()](Admission& terms) {
    return self->AcceptSpecs(terms);
  };
  admission.seat = [self = uploads_.Track(shared_from_this()),
                    caller = std::move(caller)](Contribution staged) {
    self->LockAndContribute(self->shared_from_this(), std::move(staged), caller);
  };
  return admission;
}

absl::StatusOr<uint64_t> Trainer::AcceptSpecs(Admission& terms) {
  const SnapshotPtr current = model_->current();
  if (!current) return ModelNotFound(model_->name());
  Contribution& upload = terms.contribution;
  upload.result_layout = current->bundle->contents().layout;
  std::shared_ptr<const Match> match = last_match();
  if (!match || match->sent != upload.sent.layout || match->model.lock() != upload.result_layout) {
    GW_ASSIGN_OR_RETURN(std::vector<uint32_t> places,
                        MatchToModel(*upload.sent.layout, *upload.result_layout));
    match = std::make_shared<Match>(
        Match{upload.sent.layout, upload.result_layout, std::move(places), upload.HasWrites()});
    absl::MutexLock lock(mutex_);
    last_match_ = match;
  }
  upload.places = match->places;
  // A round applies all writes before its first slice, so they must be complete when it closes.
  if (match->has_writes) terms.overlap.reset();
  return Contribution::BytesToStage(*upload.sent.layout);
}

std::shared_ptr<const Trainer::Match> Trainer::last_match() const {
  absl::MutexLock lock(mutex_);
  return last_match_;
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

void Trainer::Review() {
  if (round_is_open_) driver_.RequestReview(shared_from_this());
  if (const std::shared_ptr<const Workers> workers = this->workers()) {
    workers->group->Review();
    workers->run->Review();
  }
}

Detached Trainer::LockAndContribute(Self /*self*/, Contribution contribution, Caller caller) {
  const AsyncMutex::Guard guard = co_await model_->state_mutex().Lock();
  if (contribution.lost()) co_return;
  if (round_ && !round_->DropLost(&contribution.who)) EndRound();
  if (absl::Status status = MakeWayFor(contribution, caller); !status.ok())
    co_return caller.promise.Set(std::move(status));
  Round::Seat* seat = Place(std::move(contribution), caller);
  if (seat == nullptr) co_return;
  seated_.Raise();
  const bool waits = caller.waits();
  Round::AttachCaller(*seat, std::move(caller));
  const Verdict verdict = round_->Review(*roster_, environment_.now().steady);
  if (!waits && verdict == Verdict::kStayOpen) {
    Caller& leaving = seat->callers.back();
    if (leaving.disposition.outcome == Outcome::kApplied)
      leaving.disposition.outcome = Outcome::kAccepted;
    leaving.promise.Set(AnswerFor(leaving, model_->current(), nullptr));
  }
  (co_await Advance(verdict)).IgnoreError();
}

Detached Trainer::LockAndDescribe(Self /*self*/) {
  const AsyncMutex::Guard guard = co_await model_->state_mutex().Lock();
  if (model_->deleted()) co_return status_cache_.Answer(ModelNotFound(model_->name()));
  ModelStatus status = Status();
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

ModelStatus Trainer::Status() const {
  ModelStatus status = StatusAt(*model_->current());
  if (round_) status.open_round = round_->Describe(environment_.now().steady);
  return status;
}

Task<absl::Status> Trainer::ReviewLocked() {
  if (round_ && !round_->DropLost()) EndRound();
  if (!round_) co_return absl::OkStatus();
  co_return co_await Advance(round_->Review(*roster_, environment_.now().steady));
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

Round::Seat* Trainer::Place(Contribution contribution, Caller& caller) {
  const SnapshotPtr current = model_->current();
  const auto answer = [&](absl::StatusOr<Answer> result) {
    contribution.DropTensors();
    caller.promise.Set(std::move(result));
    return nullptr;
  };
  if (!current) return answer(ModelNotFound(model_->name()));
  if (plan_->training.steps_on_workers()) {
    return answer(Error(Reason::kSettingsConflict, "model ", Quoted(model_->name()),
                        " is stepped by ", plan_->DescribeOptimizer(),
                        ": use the same optimizer, or configure the model again with replace"));
  }
  const Contributor& who = contribution.who;
  if (roster_->IsEvicted(who.worker)) return answer(WorkerEvicted(model_->name(), who.worker));
  if (caller.takes_deltas && caller.base)
    model_->ExpectDeltaReader(who.worker, caller.base->number);
  if (Round::Seat* seat = round_ ? round_->FindRequest(who) : nullptr) return seat;
  const absl::StatusOr<const Counted*> counted = counted_.Find(who);
  if (!counted.ok()) return answer(counted.status());
  if (*counted != nullptr) {
    caller.disposition = (*counted)->disposition;
    return answer(AnswerFor(caller, current, history_->Find((*counted)->round)));
  }
  if (absl::Status status = CheckStepSettings(contribution.groups, plan_->training.groups);
      !status.ok()) {
    return answer(std::move(status));
  }
  if (contribution.contributes_only) {
    if (absl::Status status = LimitContribution(contribution); !status.ok())
      return answer(std::move(status));
  }
  if (!caller.waits() && (overlaps_ || NamesShard(model_->name()))) {
    return answer(Error(Reason::kInvalidRequest, overlaps_ ? "with overlap" : "on shards",
                        " every step waits for its round: leave `reply` unset"));
  }
  if (absl::Status status =
          CheckGuardedStep(plan_->training.round, *contribution.sent.layout, caller.reply);
      !status.ok()) {
    return answer(std::move(status));
  }
  // A worker that trains gets its weights from its steps, so its last pull says nothing.
  model_->readers().Forget(who.worker);
  const uint64_t number = current->info.version.number;
  if (caller.base && current->InEpoch(*caller.base) && caller.base->number <= number)
    contribution.staleness = number - caller.base->number;
  if (std::optional<Disposition> disposition = ReasonNotToCount(contribution, caller, *current)) {
    LogRefusal(contribution, disposition->outcome);
    caller.disposition = *std::move(disposition);
    return answer(AnswerFor(caller, current, nullptr));
  }
  if (Round::Seat* seat = round_ && caller.waits() ? round_->FindWaiting(who.worker) : nullptr) {
    Round::Rejoin(*seat, std::move(caller), Outcome::kStale);
    return nullptr;
  }

  // Ignore the writes of a member that has just started from an outdated version. The weights that
  // it loaded must not undo the steps that other workers have taken since.
  const bool keep_writes = roster_->IsTraining(who.worker) || !caller.base ||
                           current->Is(*caller.base) || !roster_->members()->contains(who.worker);
  SeparateWrites(contribution, keep_writes);
  workers_write_ |= !contribution.writes.empty();
  absl::Status reserved;
  if (contribution.sent.layout->has_sparse()) reserved = stepper_->ReserveForRows(*plan_);
  if (reserved.ok()) reserved = stepper_->ReserveForWrites(*plan_, contribution);
  if (!reserved.ok()) return answer(std::move(reserved));
  const Time now = environment_.now().steady;
  if (!round_) StartRound(now);
  Round::Seat& seat = round_->Add(std::move(contribution), caller.waits(), now);
  for (const SentRows& rows : seat.contribution.rows) {
    if (!rows.was_topk)
      changes_.FollowRows(rows.place, rows.width, *current, environment_.memory.general());
  }
  return &seat;
}

void Trainer::LogRefusal(const Contribution& contribution, Outcome outcome) {
  roster_->events().Add({{.worker = contribution.who.worker,
                          .round = history_->last_number() + 1,
                          .outcome = outcome,
                          .staleness = contribution.staleness}});
}

void Trainer::SeparateWrites(Contribution& contribution, bool keep_writes) const {
  for (size_t i = 0; i < contribution.places.size(); ++i) {
    uint32_t& place = contribution.places[i];
    if (place == Contribution::kNowhere) continue;
    const bool is_write = IsWrite((*contribution.sent.layout)[i].spec, *plan_->layout);
    if (!is_write && plan_->Changes(place)) continue;
    Buffer values = std::move(contribution.sent.tensors[i]);
    if (is_write && keep_writes && contribution.counts())
      contribution.writes.emplace_back(place, std::move(values));
    place = Contribution::kNowhere;
  }
}

std::optional<Disposition> Trainer::ReasonNotToCount(const Contribution& contribution,
                                                     const Caller& caller,
                                                     const Snapshot& current) const {
  const Training& training = plan_->training;
  if (training.max_steps > 0 && current.info.steps >= training.max_steps) {
    return Disposition{Outcome::kFinished,
                       absl::StrCat("training ended at max_steps, ", training.max_steps)};
  }
  if (contribution.result_layout != plan_->layout) {
    return Disposition{Outcome::kStale, "a push changed the model's tensors during the upload"};
  }
  if (contribution.progress && !training.round.overlap) {
    return Disposition{Outcome::kStale, "overlap was turned off during the upload"};
  }
  if (const std::string& worker = contribution.who.worker;
      contribution.contributes_only && round_ && round_->HasSeatOf(worker) &&
      (!caller.waits() || round_->FindWaiting(worker) == nullptr)) {
    return Disposition{Outcome::kStale,
                       "the round holds a contribution from this worker already, and its token "
                       "allows one seat"};
  }
  if (!caller.base) return std::nullopt;
  if (!current.InEpoch(*caller.base)) {
    return Disposition{
        Outcome::kStale,
        absl::StrCat("the model was rolled back or created anew, and is at version ",
                     current.info.version.number, " of epoch ", Quoted(current.info.version.epoch),
                     "; the gradient was computed in epoch ", Quoted(caller.base->epoch))};
  }
  const uint64_t number = current.info.version.number;
  const bool in_step = caller.waits() && (training.round.size != 1 || NamesShard(model_->name()));
  const uint64_t allowed = training.max_staleness.value_or(in_step ? 0 : number);
  if (caller.base->number <= number && number - caller.base->number <= allowed) return std::nullopt;
  return Disposition{Outcome::kStale,
                     absl::StrCat("the gradient was computed on version ", caller.base->number,
                                  " and the model is at ", number)};
}

Task<absl::Status> Trainer::Advance(Verdict verdict) {
  if (round_->provisional() && WithdrawIfStuck(verdict)) co_return absl::OkStatus();
  if (verdict == Verdict::kExpired) {
    roster_->events().Add(
        round_->Events(history_->last_number() + 1, environment_.now().steady, /*expired=*/true));
  }
  const RoundDriver::Actions actions{.close = [this] { return CloseRound(); },
                                     .fold = [this] { return FoldRound(); },
                                     .staging = staging_.get()};
  const RoundDriver::Result result = co_await driver_.Advance(*round_, verdict, actions);
  if (result.ended) EndRound();
  co_return result.status;
}

Buffer Trainer::MemoryForSum(uint32_t tensor) const {
  return environment_.memory.pool().Allocate(FoldedBytes((*plan_->layout)[tensor]));
}

Task<absl::Status> Trainer::FoldRound() {
  co_await ResumeOn(environment_.executor);
  round_->FoldWrites(environment_, model_->current()->bundle->contents());
  co_return co_await round_->Fold(environment_, std::bind_front(&Trainer::MemoryForSum, this));
}

Task<absl::Status> Trainer::CloseRound() {
  if (round_->provisional()) co_return co_await CloseProvisionalRound();
  if (plan_->training.sparse_steps) {
    SparseStep step;
    co_return co_await StepRound(step);
  }
  DenseStep step;
  co_return co_await StepRound(step);
}

Task<absl::Status> Trainer::StepRound(StepMethod& method) {
  if (round_->overlapped()) {
    status_cache_.SetProvider([this, status = Status(), describe = round_->Describer()]() mutable {
      status.open_round = describe(environment_.now().steady);
      return status;
    });
  }
  const absl::Cleanup clear_provider = [this] { status_cache_.SetProvider(nullptr); };
  co_await ResumeOn(environment_.executor);
  const Moment now = environment_.now();
  const std::shared_ptr<RoundRecord> record = round_->Close(history_->last_number() + 1, now);
  GW_CO_RETURN_IF_ERROR(co_await round_->Screen(environment_));
  GW_CO_RETURN_IF_ERROR(round_->FoldRows(std::bind_front(&Trainer::MemoryForSum, this)));
  GW_CO_ASSIGN_OR_RETURN(const std::optional<Schedule> schedule, AdoptRoundSettings());

  const StepMethod::AnswerEarly answer_early = [&](const SnapshotPtr& next,
                                                   const BundleView* tensors) {
    round_->ForEachCaller([&](Caller& caller) {
      // Which rows have changed is known only after the step.
      if (!caller.takes_rows.empty() || caller.takes_deltas) return;
      Answer answer = AnswerFor(caller, next, record);
      if (tensors != nullptr) answer.tensors = *tensors;
      if (answer.tensors) caller.promise.Set(std::move(answer));
    });
  };
  GW_CO_ASSIGN_OR_RETURN(
      const Stepper::Result result,
      co_await stepper_->Step(*plan_, *round_, *record, schedule ? &*schedule : nullptr, changes_,
                              method, answer_early));
  if (result.next) (co_await model_->LogChanges(*result.next)).IgnoreError();
  // Finish the bookkeeping before any reply completes, so that a worker's next upload finds the
  // memory free and the new version published.
  round_->DropTensors();
  round_->RecordOutcomes(record->number, result.skipped, counted_);
  for (const std::string& worker : record->workers) roster_->SetTraining(worker, true);
  roster_->events().Add(round_->Events(record->number, now.steady));
  roster_->FillSeats(record->workers, PlannedSeats(round_->policy()));
  driver_.Record(*round_, record, *history_);
  model_->NoteChange();
  status_cache_.SetProvider(nullptr);
  if (result.next) {
    model_->PublishStep(result.next);
    result.next->bundle->Finish();
    method.OnPublished();
  }
  round_->ForEachCaller([&](Caller& caller) {
    if (!caller.promise.abandoned())
      caller.promise.Set(AnswerFor(caller, model_->current(), record));
  });
  co_return absl::OkStatus();
}

absl::StatusOr<std::optional<Schedule>> Trainer::AdoptRoundSettings() {
  const Contribution* chosen = seniority_.Count(round_->seats(), *roster_->members());
  const bool votes = VotesOnSettings(*round_);
  if (votes) chosen = VoteOnGroups(*round_);
  if (chosen != nullptr) GW_RETURN_IF_ERROR(AdoptStepSettings(chosen->groups));
  ExplainUnheededRates(*round_, plan_->training.groups);
  if (chosen == nullptr) return std::nullopt;
  return votes ? VoteOnSchedule(*round_) : chosen->schedule;
}

void Trainer::StartRound(Time now) {
  round_opened_at_ = now;
  round_is_open_ = true;
  round_ = std::make_unique<Round>(plan_->training.round, plan_->layout, roster_->members(), now,
                                   model_->name());
  round_->ExpectBack(std::exchange(expected_back_, {}), now + kRejoinWithin);
}

void Trainer::EndRound() {
  round_.reset();
  round_is_open_ = false;
  if (!next_plan_) return;
  plan_ = std::move(next_plan_);
  stepper_->NoteNewPlan();
  FollowPlan(*model_->current());
}

Answer Trainer::AnswerFor(const Caller& caller, const SnapshotPtr& snapshot, RecordPtr record) {
  Answer answer{.disposition = caller.disposition,
                .round = std::move(record),
                .model = {snapshot, &snapshot->info},
                .progress = caller.progress};
  const std::optional<Version>& base = caller.base;
  if (caller.reply == Reply::kNone ||
      (caller.reply == Reply::kLatest && base && snapshot->Is(*base))) {
    return answer;
  }
  answer.tensors =
      changes_.RowsSince(base, *snapshot, caller.takes_rows, environment_.memory.general());
  if (caller.takes_deltas && base && snapshot->InEpoch(*base)) {
    if (const std::shared_ptr<DeltaLog> log = model_->delta_log())
      answer.deltas = [log, number = base->number, snapshot] {
        return log->Since(number, snapshot);
      };
  }
  return answer;
}

}  // namespace gradwire::server
