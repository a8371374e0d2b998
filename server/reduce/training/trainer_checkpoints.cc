// The Trainer methods that capture a checkpoint, start from one, and roll back to one.
#include "common/base/status_macros.h"
#include "server/reduce/sweep.h"
#include "server/reduce/tensor_list.h"
#include "server/reduce/training/settings.h"
#include "server/reduce/training/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// Returns the part of `state` that stays valid when `pushed` is published and plan `after` replaces
// plan `before`.
TensorList StateThatStays(const TensorList& state, const Plan& before, const Plan& after,
                          const Layout& pushed) {
  const auto stays = [&](std::string_view key, std::string_view name) {
    const std::optional<uint32_t> then = before.layout->Find(name);
    const std::optional<uint32_t> now = after.layout->Find(name);
    const Algorithm* was = then ? before.AlgorithmOf(*then) : nullptr;
    const Algorithm* is = now ? after.AlgorithmOf(*now) : nullptr;
    if (!then || !now || was == nullptr || is == nullptr || was->index() != is->index())
      return false;
    const TensorSpec& a = (*before.layout)[*then].spec;
    const TensorSpec& b = (*after.layout)[*now].spec;
    return a.shape == b.shape && a.part == b.part && SumType(a.dtype) == SumType(b.dtype) &&
           !((key == "master" || key == "unpublished") && pushed.Find(name));
  };
  const auto kept = std::make_shared<std::vector<size_t>>();
  for (size_t i = 0; i < state.size; ++i) {
    const std::string name = state.spec(i).name;
    const size_t slash = name.find('/');
    if (stays(name.substr(0, slash), name.substr(slash + 1))) kept->push_back(i);
  }
  return {kept->size(), [kept, spec = state.spec](size_t i) { return spec((*kept)[i]); },
          [kept, read = state.read](size_t i, auto... where) { read((*kept)[i], where...); }};
}

}  // namespace

Checkpoint Trainer::SettingsAndHistory() const {
  Checkpoint checkpoint{
      .history = history_->All(), .counted = counted_.Save(), .workers_write = workers_write_};
  checkpoint.evictions = roster_->evictions();
  checkpoint.lineage = lineage_;
  if (plan_) checkpoint.training = plan_->training;
  if (next_plan_) checkpoint.next_training = next_plan_->training;
  return checkpoint;
}

Future<absl::StatusOr<Checkpoint>> Trainer::Capture() {
  return WithLock<Checkpoint>([this](const Hold& hold) -> Work<Checkpoint> {
    Checkpoint checkpoint = SettingsAndHistory();
    checkpoint.model = model_->Save();
    checkpoint.weights = ListOf(model_->current()->bundle->contents());
    if (!plan_) co_return checkpoint;
    if (environment_.stopping && round_ && round_->HasAccepted()) {
      GW_CO_RETURN_IF_ERROR(co_await FoldRound());
      checkpoint.round = round_->Save();
    }
    TensorList& state = checkpoint.optimizer;
    GW_CO_ASSIGN_OR_RETURN(state, State());
    if (plan_->training.steps_on_workers()) co_return checkpoint;
    const bool copied = co_await ReadFromCopy(environment_, state);
    if (copied && !checkpoint.round) co_return checkpoint;
    // Hold the state mutex, and so pause training, until the checkpoint has been written. It refers
    // to live memory: the optimizer's state if that was not copied, or the open round.
    state.read = [hold, read = std::move(state.read)](auto... where) { read(where...); };
    co_return checkpoint;
  });
}

Task<absl::Status> Trainer::SaveAhead(const Model::Pending& pending,
                                      const CheckpointStore::Writer& write,
                                      const TensorList* state) {
  Checkpoint checkpoint = SettingsAndHistory();
  checkpoint.model = pending.saved;
  checkpoint.weights = ListOf(pending.snapshot->bundle->contents());
  if (state != nullptr) {
    checkpoint.optimizer = *state;
  } else if (plan_) {
    GW_CO_ASSIGN_OR_RETURN(checkpoint.optimizer, State());
  }
  if (draft_plan_) {
    checkpoint.training = draft_plan_->training;
    checkpoint.next_training.reset();
    if (state == nullptr && !plan_->training.steps_on_workers()) {
      checkpoint.optimizer =
          StateThatStays(checkpoint.optimizer, *plan_, *draft_plan_, *pending.pushed);
    }
  }
  co_return co_await Await(write(std::move(checkpoint)), environment_.executor);
}

absl::Status Trainer::Restore(const Checkpoint& checkpoint) {
  for (const RecordPtr& record : checkpoint.history) history_->Add(record);
  restored_rounds_ = history_->last_number();
  if (!checkpoint.history.empty()) expected_back_ = checkpoint.history.back()->workers;
  counted_.Restore(checkpoint.counted);
  workers_write_ = checkpoint.workers_write;
  roster_->SetEvictions(checkpoint.evictions);
  lineage_ = checkpoint.lineage;
  if (!checkpoint.training) return absl::OkStatus();
  // As after a push, the settings may name tensors that the model no longer has.
  const auto adopt = [&](const Training& training) {
    GW_RETURN_IF_ERROR(CheckTraining(training));
    return Install(Plan{training}.For(model_->current()->bundle->contents().layout));
  };
  GW_RETURN_IF_ERROR(adopt(*checkpoint.training));
  if (plan_->training.steps_on_workers()) {
    workers()->group->NoteRestart();
    GW_ASSIGN_OR_RETURN(const auto layout, LayoutOf(checkpoint.optimizer));
    GW_ASSIGN_OR_RETURN(worker_state_, AllocateCopy(environment_, layout, kOptimizerState));
    return CatchAsStatus([&] {
      for (size_t i = 0; i < layout->size(); ++i)
        checkpoint.optimizer.read(i, 0, (*layout)[i].plain_bytes(), worker_state_.tensors[i].get());
    });
  }
  GW_RETURN_IF_ERROR(stepper_->SetState(*plan_, checkpoint.optimizer));
  if (checkpoint.round) GW_RETURN_IF_ERROR(RestoreRound(*checkpoint.round));
  return checkpoint.next_training ? adopt(*checkpoint.next_training) : absl::OkStatus();
}

absl::Status Trainer::RestoreRound(const SavedRound& saved) {
  // Every caller of a robust round waits, and sends its contribution again after a restart.
  if (IsRobust(plan_->training.round)) return absl::DataLossError("its open round is a robust one");
  for (const SavedRound::Seat& seat : saved.seats) {
    GW_RETURN_IF_ERROR(CheckContributor(seat.who));
    GW_RETURN_IF_ERROR(CheckStepSettings(seat.groups, plan_->training.groups));
  }
  const Time now = environment_.now().steady;
  StartRound(now);
  return round_->Restore(saved, now, [&](const SavedRound::Folded& folded, uint64_t bytes) {
    // Configure has already reserved the memory for the running sums.
    if (!folded.is_write) return environment_.memory.pool().Allocate(bytes);
    return staging_->TryReserve(bytes).value_or(Reservation()).Allocate(bytes);
  });
}

Future<absl::StatusOr<ModelInfo>> Trainer::Rollback(RollbackOrder order, Checkpoint checkpoint,
                                                    Bundle weights, Reservation reservation,
                                                    CheckpointStore::Writer write) {
  return WithLock<ModelInfo>([this, order = std::move(order), checkpoint = std::move(checkpoint),
                              weights = std::move(weights), reservation = std::move(reservation),
                              write = std::move(write)](const Hold&) mutable -> Work<ModelInfo> {
    const ModelInfo& saved = checkpoint.model.info;
    // The new epoch makes every gradient stale that was computed on the weights being given up.
    PushOrder push{.model = model_->name(),
                   .metadata = saved.metadata,
                   .request = order.request,
                   .position = TrainingPosition{saved.steps, saved.schedule},
                   .goes_back_to = saved.version.number};
    for (const auto& [key, value] : order.metadata) push.metadata[key] = value;

    // As after a push, a parameter has its state only if the optimizer is still the same.
    const bool on_workers = steps_on_workers();
    TensorList state = ListOf({std::make_shared<Layout>()});
    if (const std::optional<Training>& then = checkpoint.training;
        plan_ && then && then->worker_optimizer == plan_->training.worker_optimizer) {
      const Plan& now = next_plan_ ? *next_plan_ : *plan_;
      state = on_workers ? checkpoint.optimizer
                         : StateThatStays(checkpoint.optimizer, Plan{*then}.For(weights.layout),
                                          now.For(weights.layout), Layout());
    }
    Bundle worker_state;
    if (on_workers) {
      GW_CO_ASSIGN_OR_RETURN(worker_state, co_await CopyOf(environment_, state, kOptimizerState));
      workers()->run->SkipUnknownVersions();
    }

    const Lineage before = lineage_;
    const Model::Saver save = [&](const Model::Pending& pending) -> Task<absl::Status> {
      if (plan_ && !on_workers)
        GW_CO_RETURN_IF_ERROR(stepper_->CheckState(*draft_plan_, *pending.snapshot, state));
      lineage_ = {checkpoint.lineage.undone, history_->last_number()};
      lineage_.undone.push_back({saved.version.number, pending.saved.info.version.number});
      co_return co_await SaveAhead(pending, write, &state);
    };
    const absl::StatusOr<PushResult> pushed =
        co_await model_->Push(push, std::move(weights), std::move(reservation), max_tensors_, save);
    if (!pushed.ok()) {
      lineage_ = before;
      co_return pushed.status();
    }
    spdlog::info("model {}: rolled back to step {}, the checkpoint of version {}, as version {}",
                 model_->name(), saved.steps, saved.version.number, pushed->model.version.number);
    if (on_workers) {
      worker_state_ = std::move(worker_state);
      pushed_since_worker_state_ = false;
    } else if (plan_) {
      GW_CO_RETURN_IF_ERROR(stepper_->SetState(*plan_, state));
    }
    co_return pushed->model;
  });
}

Future<absl::StatusOr<RunSoFar>> Trainer::DescribeRun() {
  return WithLock<RunSoFar>([this](const Hold&) -> Work<RunSoFar> {
    co_return RunSoFar{
        steps_on_workers() ? workers()->run->head() : model_->current()->info.version.number,
        lineage_, history_->All(), roster_->evictions().workers};
  });
}

}  // namespace gradwire::server
