// The Trainer methods that let a worker get and set the optimizer's state, and get the open round's
// writes.

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "server/reduce/tensor_list.h"
#include "server/reduce/training/trainer.h"

namespace gradwire::server {

absl::StatusOr<TensorList> Trainer::State() {
  if (plan_->training.steps_on_workers()) return ListOf(worker_state_);
  return stepper_->State(*plan_);
}

Future<absl::StatusOr<std::optional<Bundle>>> Trainer::GetWrites(const std::string& worker,
                                                                 const Version& base) {
  return WithLock<std::optional<Bundle>>([=, this](const Hold&) -> Work<std::optional<Bundle>> {
    const SnapshotPtr current = model_->current();
    const auto layout = std::make_shared<Layout>();
    Bundle written{layout};
    if (!current->Is(base) || !roster_->OthersAreTraining(worker)) co_return written;
    // Workers write only after a step, so there are no writes to wait for on a pushed version.
    const bool may_follow = workers_write_ && current->pushed_at < current->info.version.number;
    if (!round_) co_return may_follow ? std::nullopt : std::optional(written);
    Round::Work writes = round_->GatherWrites();
    for (const uint32_t place : writes.places)
      GW_CO_RETURN_IF_ERROR(layout->Add(current->layout()[place].spec));
    GW_CO_ASSIGN_OR_RETURN(written, AllocateCopy(environment_, layout, "the round's writes"));
    GW_CO_RETURN_IF_ERROR(
        co_await Sweep(environment_.executor, writes.places.size(), [&](size_t i) {
          writes.reductions[i].current =
              current->bundle->contents().tensors[writes.places[i]].get();
          writes.reductions[i].output = written.tensors[i].get();
          // Count the caller as a vote for the old values. Otherwise the first worker to arrive
          // would have a majority alone.
          if (std::optional<Vote>& vote = writes.reductions[i].vote) ++vote->absent;
          environment_.aggregator.MergeWrites(writes.reductions[i]);
        }));
    co_return written;
  });
}

Future<absl::StatusOr<Trainer::OptimizerState>> Trainer::GetState(
    const std::optional<Version>& have) {
  return WithLock<OptimizerState>([=, this](const Hold&) -> Work<OptimizerState> {
    Bundle copy = worker_state_;
    if (!plan_->training.steps_on_workers()) {
      GW_CO_ASSIGN_OR_RETURN(const TensorList tensors, stepper_->State(*plan_));
      GW_CO_ASSIGN_OR_RETURN(copy, co_await CopyOf(environment_, tensors, kOptimizerState));
    }
    const SnapshotPtr current = model_->current();
    if (have && !current->Is(*have)) {
      GW_CO_ASSIGN_OR_RETURN(copy, AppendValues(std::move(copy), current->bundle->contents()));
    }
    co_return OptimizerState{current->info, std::move(copy), pushed_since_worker_state_};
  });
}

Future<absl::StatusOr<RestoreResult>> Trainer::SetState(RestoreOrder order, Bundle bundle,
                                                        Reservation reservation,
                                                        CheckpointStore::Writer write) {
  return WithLock<RestoreResult>([this, order = std::move(order), bundle = std::move(bundle),
                                  reservation = std::move(reservation), write = std::move(write)](
                                     const Hold&) mutable -> Work<RestoreResult> {
    PushOrder push{.model = model_->name(),
                   .expected = order.expected,
                   .partial = !order.whole,
                   .request = order.request,
                   .number = order.refreshes};
    const bool on_workers = plan_->training.steps_on_workers();
    if (order.refreshes > 0 && !(on_workers && workers()->run->CanRefresh(order.refreshes)))
      co_return RestoreResult{{false, model_->current()->info}};
    GW_CO_ASSIGN_OR_RETURN(const std::optional<PushResult> foregone,
                           model_->ResultWithoutUpload(push));
    const bool repeats = foregone && foregone->accepted;
    if (order.phase == Phase::kLeaving) roster_->SetTraining(order.worker, false);
    if (!repeats && order.phase != Phase::kTraining && roster_->OthersAreTraining(order.worker)) {
      roster_->SetTraining(order.worker, order.phase == Phase::kStarting);
      co_return RestoreResult{{false, model_->current()->info}, /*others_training=*/true};
    }
    if (foregone) co_return RestoreResult{*foregone};

    GW_CO_ASSIGN_OR_RETURN(StateAndValues sent, SplitValues(bundle));
    const TensorList state = ListOf(sent.state);
    if (order.keep_state && state.size > 0) {
      co_return Error(Reason::kInvalidRequest, Quoted(state.spec(0).name),
                      " is optimizer state, and keep_state is set: leave one of them out");
    }
    if (order.refreshes > 0 && sent.values.tensors.empty()) {
      co_return Error(Reason::kInvalidRequest,
                      "a refresh has no weights: send them as \"value/NAME\", with the state");
    }
    // Check the state before the weights are published, so that both change or neither does.
    const Plan& next = next_plan_ && !sent.values.tensors.empty() ? *next_plan_ : *plan_;
    if (!order.keep_state && !on_workers)
      GW_CO_RETURN_IF_ERROR(stepper_->CheckState(next, *model_->current(), state));
    if (order.steps) push.position = {*order.steps, std::move(order.schedule)};
    Model::Saver save;
    if (write) {
      save = [&](const Model::Pending& pending) {
        return SaveAhead(pending, write, order.keep_state ? nullptr : &state);
      };
    }
    if (!sent.values.tensors.empty()) {
      push.metadata = model_->current()->info.metadata;
      for (const auto& [key, value] : order.metadata) push.metadata[key] = value;
      GW_CO_RETURN_IF_ERROR((co_await model_->Push(push, std::move(sent.values),
                                                   std::move(reservation), max_tensors_, save))
                                .status());
      workers_write_ |= order.phase == Phase::kLeaving;
      if (order.phase == Phase::kStarting) roster_->SetTraining(order.worker, true);
    } else if (order.steps || !order.keep_state) {
      GW_CO_RETURN_IF_ERROR(co_await model_->UpdatePosition(push, save));
    }
    if (!order.keep_state && on_workers) {
      worker_state_ = sent.state;
      pushed_since_worker_state_ = false;
    } else if (!order.keep_state) {
      GW_CO_RETURN_IF_ERROR(stepper_->SetState(*plan_, state));
    }
    co_return RestoreResult{{true, model_->current()->info}};
  });
}

}  // namespace gradwire::server
