// A trainer's state, out to checkpoints and callers, back in, and level with other shards'.
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/settings.h"
#include "server/reduce/sweep.h"
#include "server/reduce/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

Task<absl::StatusOr<Bundle>> CopyOf(Environment& environment, std::span<const LazyTensor> tensors) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, LayoutOf(tensors));
  // Not waited for: the memory may be held by the open round, which needs the turn to give it up.
  std::optional<Reservation> room = environment.memory.general().TryReserve(layout->plain_bytes());
  if (!room) {
    co_return Error(Reason::kMemoryFull, "a copy of the optimizer's state needs ",
                    FormatBytes(layout->plain_bytes()),
                    ": ask between rounds, or raise the server's --memory-limit");
  }
  Bundle copy{layout};
  GW_CO_RETURN_IF_ERROR(Guarded([&] {
    for (const Layout::Entry& entry : *layout)
      copy.tensors.push_back(room->Allocate(entry.plain_bytes()));
  }));
  GW_CO_RETURN_IF_ERROR(co_await Sweep(environment.executor, tensors.size(), [&](size_t i) {
    tensors[i].read(0, (*layout)[i].plain_bytes(), copy.tensors[i].get());
  }));
  co_return copy;
}

}  // namespace

Future<absl::StatusOr<Checkpoint>> Trainer::Capture() { return InTurn(&Trainer::CaptureInTurn); }

Future<absl::StatusOr<Trainer::OptimizerState>> Trainer::GetState() {
  return InTurn(&Trainer::GetStateInTurn);
}

Future<absl::StatusOr<PushResult>> Trainer::SetState(Bundle state,
                                                     std::optional<Version> expected) {
  return InTurn(&Trainer::SetStateInTurn, std::move(state), std::move(expected));
}

Future<absl::StatusOr<ModelInfo>> Trainer::CatchUp(uint64_t number, uint64_t steps) {
  return InTurn(&Trainer::CatchUpInTurn, number, steps);
}

absl::Status Trainer::Restore(const Checkpoint& checkpoint) {
  for (const RecordPtr& record : checkpoint.history) history_.Add(record);
  for (const auto& [key, counted] : checkpoint.counted) counted_.Add(key, counted);
  if (!checkpoint.training) return absl::OkStatus();
  // As after a push, the settings may name tensors that the model no longer has.
  const auto adopt = [&](const Training& training) {
    GW_RETURN_IF_ERROR(CheckTraining(training));
    return Install(Plan{training}.For(model_->current()->bundle->contents().layout));
  };
  GW_RETURN_IF_ERROR(adopt(*checkpoint.training));
  GW_RETURN_IF_ERROR(stepper_->SetState(*plan_, checkpoint.optimizer));
  return checkpoint.next_training ? adopt(*checkpoint.next_training) : absl::OkStatus();
}

template <typename Result, typename... Arguments>
Future<Result> Trainer::InTurn(Task<Result> (Trainer::*work)(Hold, Arguments...),
                               Arguments... arguments) {
  Future<Result> future;
  [](Self self, decltype(work) work, Promise<Result> promise, Arguments... arguments) -> Detached {
    co_await ResumeOn(self->environment_.executor);
    const auto hold = std::make_shared<HeldTurn>(self);
    hold->turn = co_await self->model_->turns().Take();
    if (self->model_->deleted()) co_return promise.Set(ModelNotFound(self->model_->name()));
    promise.Set(co_await (*self.*work)(hold, std::move(arguments)...));
  }(shared_from_this(), work, future.promise(), std::move(arguments)...);
  return future;
}

Task<absl::StatusOr<ModelInfo>> Trainer::CatchUpInTurn(Hold /*hold*/, uint64_t number,
                                                       uint64_t steps) {
  const auto own_number = [this] { return model_->current()->info.version.number; };
  if (own_number() >= number || uploads_.use_count() > 1) co_return model_->current()->info;
  if (round_ && !round_->DropLost()) EndRound();
  if (round_) GW_CO_RETURN_IF_ERROR(co_await Advance(Verdict::kEveryMemberIn));
  if (own_number() < number && !environment_.stopping) {
    spdlog::warn(
        "model {}: other shards are at version {}, so version {} takes that number, without what "
        "lay between",
        model_->name(), number, own_number());
    model_->Renumber(number, steps);
  }
  co_return model_->current()->info;
}

Task<absl::StatusOr<Checkpoint>> Trainer::CaptureInTurn(Hold hold) {
  Checkpoint checkpoint{.model = model_->Save(),
                        .weights = LazyTensorsOf(model_->current()->bundle->contents()),
                        .history = history_.All(),
                        .counted = counted_.All()};
  if (!plan_) co_return checkpoint;
  checkpoint.training = plan_->training;
  if (next_plan_) checkpoint.next_training = next_plan_->training;
  GW_CO_ASSIGN_OR_RETURN(checkpoint.optimizer, stepper_->State(*plan_));
  if (const absl::StatusOr<Bundle> copy = co_await CopyOf(environment_, checkpoint.optimizer);
      copy.ok()) {
    checkpoint.optimizer = LazyTensorsOf(*copy);
    co_return checkpoint;
  }
  // With no room for a copy, training waits until the state itself has been written.
  for (LazyTensor& tensor : checkpoint.optimizer) {
    tensor.read = [hold, read = std::move(tensor.read)](auto... where) { read(where...); };
  }
  co_return checkpoint;
}

Task<absl::StatusOr<Trainer::OptimizerState>> Trainer::GetStateInTurn(Hold /*hold*/) {
  GW_CO_ASSIGN_OR_RETURN(const std::vector<LazyTensor> tensors, stepper_->State(*plan_));
  GW_CO_ASSIGN_OR_RETURN(Bundle copy, co_await CopyOf(environment_, tensors));
  co_return OptimizerState{model_->current()->info, std::move(copy)};
}

Task<absl::StatusOr<PushResult>> Trainer::SetStateInTurn(Hold /*hold*/, Bundle state,
                                                         std::optional<Version> expected) {
  const SnapshotPtr current = model_->current();
  if (expected && !current->Is(*expected)) co_return PushResult{false, current->info};
  GW_CO_RETURN_IF_ERROR(stepper_->SetState(*plan_, LazyTensorsOf(state)));
  model_->NoteChange();
  co_return PushResult{true, current->info};
}

}  // namespace gradwire::server
