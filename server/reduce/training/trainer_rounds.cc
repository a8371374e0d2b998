// The Trainer methods that take the open round from its start to its answers.
#include <functional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status_macros.h"
#include "server/reduce/training/settings_vote.h"
#include "server/reduce/training/sparse_steps.h"
#include "server/reduce/training/trainer.h"
#include "server/reduce/training/unheeded_rates.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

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

void Trainer::Review() {
  if (round_is_open_) driver_.RequestReview(shared_from_this());
  if (const std::shared_ptr<const Workers> workers = this->workers()) {
    workers->group->Review();
    workers->run->Review();
  }
}

Task<absl::Status> Trainer::ReviewLocked() {
  if (round_ && !round_->DropLost()) EndRound();
  if (!round_) co_return absl::OkStatus();
  co_return co_await Advance(round_->Review(*roster_, environment_.now().steady));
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

Future<absl::StatusOr<ModelInfo>> Trainer::CatchUp(uint64_t number, uint64_t steps) {
  return WithLock<ModelInfo>([=, this](const Hold&) -> Work<ModelInfo> {
    const auto own_number = [this] { return model_->current()->info.version.number; };
    // A copy that is behind its own workers is brought up to date by them.
    const bool awaits_copy = workers() && workers()->run->head() > own_number();
    if (own_number() >= number || uploads_.in_use() || awaits_copy)
      co_return model_->current()->info;
    if (round_ && !round_->DropLost()) EndRound();
    if (round_) GW_CO_RETURN_IF_ERROR(co_await Advance(Verdict::kEveryMemberIn));
    if (own_number() < number && !environment_.stopping) {
      spdlog::warn(
          "model {}: other shards are at version {}, so version {} is renumbered to match; this "
          "shard misses the steps in between",
          model_->name(), number, own_number());
      model_->Renumber(number, steps);
      if (steps_on_workers()) FollowWorkerPlan(*model_->current());
    }
    co_return model_->current()->info;
  });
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
    status_cache_.SetProvider(
        [this, status = StatusLocked(), describe = round_->Describer()]() mutable {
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
  ExplainUnheededRates(*round_, plan_->training.groups, chosen);
  if (chosen == nullptr) return std::nullopt;
  return votes ? VoteOnSchedule(*round_) : chosen->schedule;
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
