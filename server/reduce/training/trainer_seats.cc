// The Trainer methods that admit a step's upload, and give its contribution a seat or refuse it.
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/limited_workers.h"
#include "server/reduce/training/settings.h"
#include "server/reduce/training/trainer.h"

namespace gradwire::server {

absl::StatusOr<Admission> Trainer::Admit(Contribution contribution, Caller caller) {
  GW_RETURN_IF_ERROR(CheckContributor(contribution.who));
  GW_RETURN_IF_ERROR(CheckSchedule(contribution.schedule));
  Admission admission{std::move(contribution), staging_.get()};
  admission.needs_own_copy = bounds_norms_;
  if (overlaps_)
    admission.overlap = {environment_.aggregator.slice_elements(), environment_.now().steady};
  admission.expected_layout = matcher_.last_sent();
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
  GW_ASSIGN_OR_RETURN(const auto match, matcher_.Find(upload.sent.layout, upload.result_layout));
  upload.places = match->places;
  // A round applies all writes before its first slice, so they must be complete when it closes.
  if (match->has_writes) terms.overlap.reset();
  return Contribution::BytesToStage(*upload.sent.layout);
}

Detached Trainer::LockAndContribute(Self /*self*/, Contribution contribution, Caller caller) {
  const AsyncMutex::Guard guard = co_await model_->state_mutex().Lock();
  if (contribution.lost()) co_return;
  if (round_ && !round_->DropLost(&contribution.who)) EndRound();
  if (absl::Status status = MakeWayFor(contribution, caller); !status.ok())
    co_return caller.promise.Set(std::move(status));
  Round::Seat* seat = TakeSeat(std::move(contribution), caller);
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

Round::Seat* Trainer::TakeSeat(Contribution contribution, Caller& caller) {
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
  if (absl::Status status = CheckAgainstPlan(contribution, caller); !status.ok())
    return answer(std::move(status));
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

absl::Status Trainer::CheckAgainstPlan(Contribution& contribution, const Caller& caller) const {
  GW_RETURN_IF_ERROR(CheckStepSettings(contribution.groups, plan_->training.groups));
  if (contribution.contributes_only) GW_RETURN_IF_ERROR(LimitContribution(contribution));
  if (!caller.waits() && (overlaps_ || NamesShard(model_->name()))) {
    return Error(Reason::kInvalidRequest, overlaps_ ? "with overlap" : "on shards",
                 " every step waits for its round: leave `reply` unset");
  }
  return CheckGuardedStep(plan_->training.round, *contribution.sent.layout, caller.reply);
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

}  // namespace gradwire::server
