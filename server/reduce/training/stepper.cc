#include "server/reduce/training/stepper.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <utility>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "server/reduce/training/version_memory.h"

namespace gradwire::server {
namespace {

// Returns the factor by which torch.nn.utils.clip_grad_norm_ would scale the gradient.
double ClipScale(double clip_norm, double norm) {
  return clip_norm > 0 ? std::min(1.0, clip_norm / (norm + 1e-6)) : 1;
}

Task<absl::Status> Measure(Executor& executor, Pass& pass) {
  return Sweep(executor, pass.slice_count(), [&pass](size_t slice) { pass.Measure(slice); });
}

// Returns whether the step would make a weight or a moment non-finite, and in that case completes
// the seats' squares. With overlap the gradients are not known yet, so Pass::Apply checks each
// slice instead.
Task<absl::StatusOr<bool>> WouldOverflow(Executor& executor, Round& round, Pass& pass,
                                         double scale) {
  const double bound = round.Bound() * scale;
  if (round.overlapped() || !pass.MayOverflow(bound)) co_return false;
  std::atomic<bool> overflows = false;
  const auto try_slice = [&](size_t slice) {
    if (!overflows && !pass.Try(slice, scale, bound)) overflows = true;
  };
  GW_CO_RETURN_IF_ERROR(co_await Sweep(executor, pass.slice_count(), try_slice));
  if (!overflows) co_return false;
  // The trial stopped early, and the record must still say who sent what.
  GW_CO_RETURN_IF_ERROR(co_await Measure(executor, pass));
  round.NoteSquares(pass);
  co_return true;
}

}  // namespace

Stepper::Needs Stepper::Needs::Max(const Needs& other) const {
  return {std::max(state, other.state), std::max(staging, other.staging),
          std::max(version, other.version)};
}

Stepper::Stepper(Environment& environment, Model& model, std::shared_ptr<Account> staging)
    : environment_(environment),
      model_(model),
      state_(environment.memory.NewAccount()),
      staging_(std::move(staging)),
      optimizer_(environment.aggregator.NewOptimizer()) {}

Stepper::Needs Stepper::NeedsOf(const Plan& plan, const Snapshot& snapshot) const {
  const Layout& layout = *plan.layout;
  uint64_t sums = 0;
  uint64_t version = layout.footprint();
  for (uint32_t tensor = 0; tensor < layout.size(); ++tensor) {
    if (!plan.Changes(tensor)) continue;
    sums += FoldedBytes(layout[tensor]);
    version += layout[tensor].plain_bytes();
  }
  // A round of one seat closes at once, and so folds nothing but rows. A robust round never folds.
  const RoundPolicy& policy = plan.training.round;
  const uint64_t folded = (policy.size == 1 && !sums_rows_) || IsRobust(policy) ? 0 : sums;
  // A guarded round holds all its contributions. No floor is set for that with sparse steps, whose
  // contributions are small, or if the workers step, because their Group has its own account.
  const bool holds_all =
      IsGuarded(policy) && !plan.training.sparse_steps && !plan.training.steps_on_workers();
  const uint64_t seats = holds_all ? PlannedSeats(policy) : 1;
  return {optimizer_->HostBytes(ParametersOf(plan, snapshot), plan.training) + folded,
          seats * (sums + layout.footprint()), version};
}

absl::Status Stepper::Reserve(const Needs& needs, Model::Observer::Reserve reserve_version) {
  const auto set_floors = [&](const Needs& floors) {
    GW_RETURN_IF_ERROR(state_->SetFloor(floors.state, 0, ""));
    return staging_->SetFloor(0, floors.staging, "");
  };
  if (set_floors(needs.Max(reserved_)).ok() && reserve_version(needs.version).ok()) {
    reserved_ = needs;
    writable_.clear();
    return set_floors(reserved_);
  }
  set_floors(reserved_).IgnoreError();
  const uint64_t limit = environment_.memory.limit();
  const uint64_t total = needs.state + needs.staging + 2 * needs.version;
  return Error(total > limit ? Reason::kTooLarge : Reason::kMemoryFull, "training model ",
               Quoted(model_.name()), " needs at least ", FormatBytes(total),
               " for its weights, optimizer state and one round, and there is no room within the "
               "server's --memory-limit of ",
               FormatBytes(limit), ": raise it",
               total > limit ? "" : ", delete a model, or keep fewer versions");
}

absl::Status Stepper::Reserve(const Needs& needs) {
  return Reserve(needs, [&](uint64_t bytes) { return model_.ReserveForRounds(bytes); });
}

absl::Status Stepper::ReserveForWrites(const Plan& plan, const Contribution& contribution) {
  const auto has_room = [&](const auto& write) { return writable_.contains(write.first); };
  if (std::ranges::all_of(contribution.writes, has_room)) return absl::OkStatus();
  absl::flat_hash_set<uint32_t> writable = writable_;
  for (const auto& [place, values] : contribution.writes) writable.insert(place);
  Needs needs = NeedsOf(plan, *model_.current());
  for (const uint32_t place : writable) {
    const uint64_t bytes = (*plan.layout)[place].plain_bytes();
    // One copy is being uploaded, and a folded round holds another.
    needs.staging += bytes;
    needs.state += bytes;
    if (!plan.Changes(place)) needs.version += bytes;
  }
  needs.staging += plan.layout->footprint();
  GW_RETURN_IF_ERROR(Reserve(needs.Max(reserved_)));
  writable_ = std::move(writable);
  return absl::OkStatus();
}

absl::Status Stepper::ReserveForRows(const Plan& plan) {
  if (std::exchange(sums_rows_, true)) return absl::OkStatus();
  absl::Status status = Reserve(NeedsOf(plan, *model_.current()).Max(reserved_));
  sums_rows_ = status.ok();
  return status;
}

void Stepper::NotePush(const Layout& pushed, const Snapshot& next) {
  prepared_ = false;
  reload_all_ |= pushed.size() == next.layout().size();
  if (reload_all_) return;
  for (const Layout::Entry& entry : next.layout()) {
    if (pushed.Find(entry.spec.name)) pushed_.insert(next.layout()[entry.owner].spec.name);
  }
}

absl::Status Stepper::Prepare(const Plan& plan) {
  if (prepared_) return absl::OkStatus();
  const SnapshotPtr current = model_.current();
  GW_RETURN_IF_ERROR(
      CatchAsStatus([&] { optimizer_->Prepare(ParametersOf(plan, *current), plan.training); }));
  prepared_ = true;
  reload_all_ = false;
  pushed_.clear();
  return absl::OkStatus();
}

absl::StatusOr<TensorList> Stepper::State(const Plan& plan) {
  GW_RETURN_IF_ERROR(partial_step_error_);
  GW_RETURN_IF_ERROR(Prepare(plan));
  const SnapshotPtr current = model_.current();
  TensorList state = optimizer_->State(ParametersOf(plan, *current), plan.training);
  state.read = [current, read = std::move(state.read)](auto... where) { read(where...); };
  state.spec = [layout = plan.layout, spec = std::move(state.spec)](size_t i) { return spec(i); };
  return state;
}

absl::Status Stepper::CheckState(const Plan& plan, const Snapshot& weights,
                                 const TensorList& tensors) const {
  return CatchAsStatus(
      [&] { optimizer_->CheckState(ParametersOf(plan, weights), plan.training, tensors); });
}

absl::Status Stepper::SetState(const Plan& plan, const TensorList& tensors) {
  GW_RETURN_IF_ERROR(Prepare(plan));
  const SnapshotPtr current = model_.current();
  const std::vector<Parameter> parameters = ParametersOf(plan, *current);
  GW_RETURN_IF_ERROR(
      CatchAsStatus([&] { optimizer_->SetState(parameters, plan.training, tensors); }));
  partial_step_error_ = absl::OkStatus();
  // The loaded state may include tensors that the current settings do not use.
  Reserve(NeedsOf(plan, *current).Max(reserved_)).IgnoreError();
  return absl::OkStatus();
}

Task<absl::StatusOr<Stepper::Result>> Stepper::Step(const Plan& plan, Round& round,
                                                    RoundRecord& record, const Schedule* schedule,
                                                    Changes& changes, StepMethod& method,
                                                    const StepMethod::AnswerEarly& answer_early) {
  if (std::string reason = round.ReasonToSkip(); !reason.empty())
    co_return Result{.skipped = std::move(reason)};
  GW_CO_RETURN_IF_ERROR(partial_step_error_);
  GW_CO_RETURN_IF_ERROR(Prepare(plan));
  Executor& executor = environment_.executor;
  Round::Work work = round.Gather();
  GW_CO_RETURN_IF_ERROR(co_await round.DropMinorities(environment_, work, /*for_step=*/true));
  Round::Work writes = round.GatherWrites();
  const StepMethod::GetState get_state = [&] { return State(plan); };
  GW_CO_RETURN_IF_ERROR(co_await method.Begin(work, get_state));

  const VersionMemory memory(plan, work, writes);
  const auto granted =
      model_.account().Reserve(memory.bytes(), Claimant::kWriter,
                               absl::StrCat("the next version of ", Quoted(model_.name())));
  GW_CO_ASSIGN_OR_RETURN(Reservation reservation, co_await Await(granted, executor));

  const SnapshotPtr current = model_.current();
  std::vector<Buffer> tensors;
  const BufferPool pool = environment_.memory.PoolForModel(model_.name());
  std::unique_ptr<Pass> pass;
  GW_CO_RETURN_IF_ERROR(CatchAsStatus([&] {
    tensors = memory.Allocate(current->bundle->contents(), reservation, pool);
    for (size_t i = 0; i < work.places.size(); ++i)
      work.reductions[i].parameter = plan.ParameterOf(work.places[i]);
    pass = optimizer_->Step(std::move(work.reductions), plan.training);
  }));

  double scale = 1;
  if (!round.overlapped() &&
      (plan.training.clip_norm > 0 || round.Bound() > std::numeric_limits<float>::max())) {
    GW_CO_RETURN_IF_ERROR(co_await Measure(executor, *pass));
    if (!std::isfinite(pass->GradientNorm())) {
      round.NoteSquares(*pass);
      co_return Result{.skipped = "the sum of the round's gradients is too large for its type"};
    }
    scale = ClipScale(plan.training.clip_norm, pass->GradientNorm());
  }

  // Updates the master weights to match written tensor `i` in `version`.
  const auto follow = [&](const Bundle& version, size_t i) {
    const uint32_t place = writes.places[i];
    const std::byte* before = current->bundle->contents().tensors[place].get();
    const std::byte* after = version.tensors[place].get();
    if (const std::optional<size_t> parameter = plan.ParameterOf(place)) {
      optimizer_->NoteWrite(*parameter, writes.reductions[i].dtype, after,
                            plan.training.sparse_steps && before != after ? before : nullptr);
    }
  };
  const SnapshotPtr next = model_.DraftStep(std::move(tensors), memory.bytes(), schedule);
  absl::Status status = co_await Sweep(executor, writes.places.size(), [&](size_t i) {
    environment_.aggregator.MergeWrites(writes.reductions[i]);
    follow(next->bundle->contents(), i);
  });
  bool overflows = false;
  if (status.ok()) {
    const absl::StatusOr<bool> trial = co_await WouldOverflow(executor, round, *pass, scale);
    status = trial.status();
    overflows = trial.value_or(false);
  }
  changes.NoteReduced(work.places, next->info.version.number);
  if (status.ok() && !overflows) {
    for (const uint32_t place : writes.places) {
      changes.NoteWrite(place, next->info.version.number,
                        std::ranges::binary_search(work.places, place));
    }
    const PreparedStep step{environment_, plan,        round,         record,  changes, *pass,
                            scale,        work.places, writes.places, current, next};
    status = co_await method.Apply(step, answer_early);
  }
  if (!status.ok() || overflows) {
    const absl::Status undone = co_await Sweep(
        executor, writes.places.size(), [&](size_t i) { follow(current->bundle->contents(), i); });
    if (!undone.ok() || pass->has_changed_state()) NotePush(*plan.layout, *current);
    if (status.ok())
      co_return Result{.skipped = "the step would have made a weight or a moment non-finite"};
    const TensorList* saved = method.saved_state();
    if (pass->has_changed_state() && (saved == nullptr || !SetState(plan, *saved).ok())) {
      status = partial_step_error_ =
          Error(Reason::kInternal, "a step of model ", Quoted(model_.name()),
                " failed partway, so its optimizer's state is unusable: load a "
                "checkpoint, or restart the server. ",
                status.message());
    }
    next->bundle->Withdraw(status);
    co_return status;
  }
  pass->Commit();
  round.NoteSquares(*pass);
  record.gradient_norm = pass->GradientNorm();
  // Comparing memory cannot fail.
  (co_await changes.NoteStep(executor, *current, *next)).IgnoreError();
  co_return Result{next};
}

std::vector<Parameter> Stepper::ParametersOf(const Plan& plan, const Snapshot& snapshot) const {
  std::vector<Parameter> parameters;
  parameters.reserve(plan.parameters.size());
  for (const auto& [tensor, group] : plan.parameters) {
    const Layout::Entry& entry = (*plan.layout)[tensor];
    parameters.push_back({.spec = &entry.spec,
                          .elements = entry.elements,
                          .group = group,
                          .current = snapshot.bundle->contents().tensors[tensor].get(),
                          .reload = reload_all_ || pushed_.contains(entry.spec.name)});
  }
  return parameters;
}

}  // namespace gradwire::server
