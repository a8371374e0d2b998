// The Trainer methods for a model whose workers step their own optimizers. Its rounds are those of
// an all-reduce Group, and a WorkerRun keeps track of the versions that the workers hold.
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

std::shared_ptr<const Trainer::Workers> Trainer::workers() const {
  absl::MutexLock lock(mutex_);
  return workers_;
}

void Trainer::FollowWorkerPlan(const Snapshot& snapshot) {
  const std::shared_ptr<const Workers> before = workers();
  std::shared_ptr<Workers> after;
  if (const Training& training = plan_->training; training.steps_on_workers()) {
    after = std::make_shared<Workers>(before ? *before : Workers());
    after->policy = training.round;
    if (!before) {
      const auto run = after->run = std::make_shared<WorkerRun>(environment_, roster_);
      after->group = std::make_shared<Group>(
          environment_, model_->name(), max_tensors_,
          Group::Owner{roster_, history_, std::bind_front(&WorkerRun::CloseRound, run)});
      after->group->WatchRoster();
    }
    if (!before || snapshot.info.version.number != before->copy)
      after->run->NoteCopy(after->copy = snapshot.info.version.number);
    // A push or a rollback ends the round that it overtakes.
    if (before && after->copy != before->copy) after->group->SkipTo(after->copy);
  }
  absl::MutexLock lock(mutex_);
  workers_ = std::move(after);
}

absl::StatusOr<Admission> Trainer::AdmitWorkerStep(uint64_t number, Contribution contribution,
                                                   Caller caller) {
  const std::shared_ptr<const Workers> workers = this->workers();
  if (!workers) {
    return Error(Reason::kSettingsConflict, "the server steps model ", Quoted(model_->name()),
                 ": call Step, or configure the model with a worker_optimizer");
  }
  GW_RETURN_IF_ERROR(CheckNumber("step", number));
  GW_RETURN_IF_ERROR(CheckSchedule(contribution.schedule));
  const bool is_behind =
      !workers->run->Admit(contribution.who.worker, number, IsGuarded(workers->policy));
  // A retry may have been counted before the others went on, which the group remembers.
  if (is_behind && !contribution.who.is_retry) {
    LogRefusal(contribution, Outcome::kStale);
    return Error(Reason::kResultGone, "the gradient was computed on version ", number, " of model ",
                 Quoted(model_->name()), ", which is at ", workers->run->head(),
                 ": call Refresh, and load the model again");
  }
  const Group::Order order{.policy = workers->policy,
                           .after_round = history_->last_number(),
                           .request = {.step = number, .is_version = true},
                           .only_repeats = is_behind};
  return workers->group->Admit(order, std::move(contribution), std::move(caller));
}

Future<absl::StatusOr<Trainer::Refreshed>> Trainer::Refresh(const RefreshOrder& order) {
  return WithLock<Refreshed>([=, this](const Hold&) -> Work<Refreshed> {
    const ModelInfo copy = model_->current()->info;
    const std::shared_ptr<const Workers> workers = this->workers();
    if (!workers) co_return Refreshed{copy, copy.version.number};
    WorkerRun& run = *workers->run;
    const uint64_t wanted = order.wanted > 0 ? order.wanted : std::max(run.head(), order.holds);
    if (copy.version.number >= wanted || run.AskForCopy(wanted, order.worker, order.holds))
      co_return Refreshed{copy, wanted};
    // Only a worker that is about to train takes the run back to the copy. For any other caller the
    // run stays, because its workers may yet return.
    if (!order.worker.empty() && !environment_.stopping && run.head() > copy.version.number) {
      spdlog::warn(
          "model {}: no worker that holds version {} is left, so the run goes back to step {}",
          model_->name(), run.head(), copy.steps);
      model_->Renumber(run.Restart(), copy.steps);
      FollowWorkerPlan(*model_->current());
    }
    co_return Refreshed{model_->current()->info, model_->current()->info.version.number};
  });
}

std::shared_ptr<void> Trainer::BeginRefresh() const {
  const std::shared_ptr<const Workers> workers = this->workers();
  return workers ? workers->run->receiving().Track(workers->run) : nullptr;
}

std::shared_ptr<void> Trainer::PauseWorkers() const {
  const std::shared_ptr<const Workers> workers = this->workers();
  return workers ? workers->run->pauses().Track(workers->run) : nullptr;
}

uint64_t Trainer::NumberAfter(uint64_t current) {
  const std::shared_ptr<const Workers> workers = this->workers();
  return workers ? workers->run->Restart() : current + 1;
}

}  // namespace gradwire::server
