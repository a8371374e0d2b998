// The Trainer methods that move state in and out: capturing and restoring checkpoints, getting and
// setting optimizer state, rolling back, and catching up with other shards.
#include <cstring>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "server/reduce/training/settings.h"
#include "server/reduce/training/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

absl::StatusOr<Bundle> AllocateCopy(Environment& environment, std::shared_ptr<const Layout> layout,
                                    std::string_view of_what) {
  // Do not wait for memory. The open round may hold it, and would need the state mutex to free it.
  std::optional<Reservation> room =
      environment.memory.general().TryReserve(layout->plain_bytes() + layout->footprint());
  if (!room) {
    return Error(Reason::kMemoryFull, "a copy of ", of_what, " needs ",
                 FormatBytes(layout->plain_bytes()),
                 ": ask between rounds, or raise the server's --memory-limit");
  }
  Bundle copy{std::move(layout)};
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    for (const Layout::Entry& entry : *copy.layout)
      copy.tensors.push_back(room->Allocate(entry.plain_bytes()));
  }));
  // The rest of the reservation accounts for the specs, so it must live as long as the layout.
  const auto held =
      std::make_shared<std::pair<decltype(layout), Reservation>>(copy.layout, *std::move(room));
  copy.layout = {held, held->first.get()};
  return copy;
}

Task<absl::StatusOr<Bundle>> CopyOf(Environment& environment, const TensorList& tensors) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, LayoutOf(tensors));
  GW_CO_ASSIGN_OR_RETURN(Bundle copy, AllocateCopy(environment, layout, "the optimizer's state"));
  GW_CO_RETURN_IF_ERROR(co_await Sweep(environment.executor, tensors.size, [&](size_t i) {
    tensors.read(i, 0, (*layout)[i].plain_bytes(), copy.tensors[i].get());
  }));
  co_return copy;
}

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
    GW_ASSIGN_OR_RETURN(const auto layout, LayoutOf(checkpoint.optimizer));
    GW_ASSIGN_OR_RETURN(worker_state_, AllocateCopy(environment_, layout, "the optimizer's state"));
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

absl::StatusOr<TensorList> Trainer::State() {
  if (plan_->training.steps_on_workers()) return ListOf(worker_state_);
  return stepper_->State(*plan_);
}

Checkpoint Trainer::SettingsAndHistory() const {
  Checkpoint checkpoint{
      .history = history_->All(), .counted = counted_.Save(), .workers_write = workers_write_};
  checkpoint.evictions = roster_->evictions();
  checkpoint.lineage = lineage_;
  if (plan_) checkpoint.training = plan_->training;
  if (next_plan_) checkpoint.next_training = next_plan_->training;
  return checkpoint;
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
                   .starts_epoch = true};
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
      GW_CO_ASSIGN_OR_RETURN(worker_state, co_await CopyOf(environment_, state));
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
          // The caller has not written it, so that the first worker to arrive has no majority.
          if (std::optional<Vote>& vote = writes.reductions[i].vote) ++vote->absent;
          environment_.aggregator.MergeWrites(writes.reductions[i]);
        }));
    co_return written;
  });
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

Future<absl::StatusOr<Trainer::OptimizerState>> Trainer::GetState(
    const std::optional<Version>& have) {
  return WithLock<OptimizerState>([=, this](const Hold&) -> Work<OptimizerState> {
    Bundle copy = worker_state_;
    if (!plan_->training.steps_on_workers()) {
      GW_CO_ASSIGN_OR_RETURN(const TensorList tensors, stepper_->State(*plan_));
      GW_CO_ASSIGN_OR_RETURN(copy, co_await CopyOf(environment_, tensors));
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
