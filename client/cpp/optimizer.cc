// Implements Client::NewOptimizer, and the methods of Optimizer that load, save and resume.
#include "gradwire/optimizer.h"

#include <exception>

#include "client/cpp/optimizer_impl.h"
#include "client/cpp/pull.h"
#include "client/cpp/start.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "common/wire/errors.h"

namespace gradwire {
namespace {

// How long a worker that joins a running model waits to receive the other workers' writes.
constexpr Seconds kPatienceForWrites{30};

}  // namespace

Optimizer::State::~State() {
  early.reset();
  SendLastWrites();
}

absl::StatusOr<bool> Optimizer::State::Load(PullOptions pull) {
  if (torn) pull.have.reset();
  GW_ASSIGN_OR_RETURN(std::optional<Snapshot> pulled,
                      internal::Pull(*shards, held.name, pull,
                                     {.targets = &weights,
                                      .model_id = held.id,
                                      .trains = true,
                                      .undoes_crash_from = held.version,
                                      .torn = &torn}));
  if (!pulled) return false;
  NoteLoaded(std::move(pulled->model), pull.compression);
  return true;
}

void Optimizer::State::NoteLoaded(ModelInfo model, Encoding encoding) {
  held = std::move(model);
  residuals.Follow(held);
  rounded = encoding != Encoding::kNone;
  torn = false;
  writes.NoteAllCurrent();
}

absl::StatusOr<internal::Restored> Optimizer::State::Restore(internal::RestoreOrder order,
                                                             v1::Phase phase) {
  order.fields.set_worker(shards->first().options().worker);
  order.fields.set_phase(phase);
  // Derive the request id from the contents, so that workers that restore the same checkpoint on
  // the same version send the same id, and the server applies it once.
  uint64_t checksum = 0;
  for (const std::span<const TensorView> tensors : {order.values, order.state}) {
    for (const TensorView& tensor : tensors) {
      if (!tensor.spec.is_buffer) checksum = ChecksumOf(tensor.bytes, checksum);
    }
  }
  if (restores.first != held.version) restores = {held.version, 0};
  if (order.fields.has_steps()) {
    order.fields.set_request_id(absl::StrCat("restore-", shards->IdOn(0, held.version.epoch), "-",
                                             held.version.number, "-", restores.second++, "-",
                                             order.fields.steps(), "-", checksum));
  }
  return internal::Restore(*shards, held.name, order);
}

absl::Status Optimizer::State::AdoptServerWeights() {
  GW_RETURN_IF_ERROR(Load({}).status());
  membership.NoteTraining();
  internal::Warn(absl::StrCat("other workers are training model ", Quoted(held.name),
                              ", so this one joins them at step ", held.steps));
  return absl::OkStatus();
}

void Optimizer::State::SendLastWrites() {
  // During stack unwinding the caller may have left a write half done, so nothing is sent.
  if (rounds == 0 || torn || std::uncaught_exceptions() > 0) return;
  const WriteList written = writes.Find();
  // Weights loaded after training, such as the best checkpoint, must not replace the server's.
  if (written.empty() || writes.LookLoaded(written)) return;
  std::vector<TensorView> values;
  values.reserve(written.size());
  for (const auto& each : written)
    values.push_back({weights.layout[each.tensor].spec, each.values});
  internal::RestoreOrder order{.expected = held.version, .values = values, .retry = false};
  order.fields.set_keep_state(true);
  order.fields.set_steps(held.steps);
  order.fields.mutable_schedule()->insert(held.schedule.begin(), held.schedule.end());
  if (const absl::Status status = Restore(order, v1::PHASE_LEAVING).status(); !status.ok()) {
    internal::Warn(
        absl::StrCat("weight changes made after this worker's last step were not saved to model ",
                     Quoted(held.name), ": ", status.message()));
  }
}

absl::StatusOr<Optimizer> Client::NewOptimizer(std::string_view model,
                                               std::vector<MutableTensorView> weights,
                                               const OptimizerOptions& options) const {
  GW_ASSIGN_OR_RETURN(internal::Targets targets, internal::Targets::Of(weights));
  // Join before pulling the weights. Otherwise an elastic round could close without this worker,
  // and make its first gradient stale.
  GW_ASSIGN_OR_RETURN(Membership membership, JoinModel(model));
  GW_ASSIGN_OR_RETURN(ConfigureResult start,
                      internal::StartTraining(*this, *shards_, model, weights, options));
  std::unique_ptr<Optimizer::State> state(new Optimizer::State{
      shards_, std::move(membership), options, std::move(targets), std::move(start.model)});
  state->options.training = std::move(start.training);
  if (state->held.steps > 0 && state->IsSynchronous()) {
    // The other workers may have clamped or averaged weights since the version that this worker
    // pulled. Apply their writes, so that all compute gradients on the same weights.
    GW_ASSIGN_OR_RETURN(
        const std::vector<Tensor> written,
        internal::GetWrites(*shards_, model, state->held.version, kPatienceForWrites));
    GW_RETURN_IF_ERROR(CopyInto(state->weights, /*fill_all=*/false, written));
  }
  state->writes.NoteAllCurrent();
  return Optimizer(std::move(state));
}

Optimizer::Optimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

absl::StatusOr<std::vector<Tensor>> Optimizer::FetchState() {
  State& state = *state_;
  state.early.reset();
  GW_ASSIGN_OR_RETURN(Snapshot found,
                      internal::GetState(*state.shards, state.held.name, state.held.version));
  if (found.model.id != state.held.id) return wire::ModelReplaced(state.held.name);
  GW_RETURN_IF_ERROR(TakeValues(found.tensors, state.weights));
  if (found.model.version != state.held.version)
    state.NoteLoaded(std::move(found.model), Encoding::kNone);
  return std::move(found.tensors);
}

absl::StatusOr<bool> Optimizer::Restore(std::span<const TensorView> optimizer_state,
                                        uint64_t steps) {
  State& state = *state_;
  state.early.reset();
  std::vector<TensorView> values;
  values.reserve(state.weights.bytes.size());
  for (size_t i = 0; i < state.weights.bytes.size(); ++i)
    values.push_back({state.weights.layout[i].spec, state.weights.bytes[i]});
  internal::RestoreOrder order{.state = optimizer_state, .values = values};
  order.fields.set_steps(steps);
  if (!state.starting) order.expected = state.held.version;
  GW_ASSIGN_OR_RETURN(
      internal::Restored restored,
      state.Restore(order, state.starting ? v1::PHASE_STARTING : v1::PHASE_UNSPECIFIED));
  if (restored.result.accepted) {
    state.NoteLoaded(std::move(restored.result.model), Encoding::kNone);
    state.starting = false;
    state.membership.NoteTraining();
    return true;
  }
  if (!state.starting) {
    return Error(
        Reason::kSettingsConflict, "model ", Quoted(state.held.name), " has moved on from version ",
        state.held.version.number,
        ", so the checkpoint was not restored: restore it on every worker after the same step");
  }
  // The other workers may have restored the same checkpoint. In that case loading their weights
  // changes nothing, and the restore counts as successful.
  state.writes.NoteAllCurrent();
  const internal::Writes before = state.writes;
  GW_RETURN_IF_ERROR(state.AdoptServerWeights());
  return before.Find().empty() && state.held.steps == steps;
}

absl::StatusOr<bool> Optimizer::Pull(Seconds wait) {
  state_->early.reset();
  GW_ASSIGN_OR_RETURN(const bool loaded,
                      state_->Load({.have = state_->held.version, .wait = wait}));
  return state_->rounded ? state_->Load({}) : loaded;
}

const Version& Optimizer::version() const { return state_->held.version; }
uint64_t Optimizer::steps() const { return state_->held.steps; }
const Schedule& Optimizer::schedule() const { return state_->held.schedule; }
const Training& Optimizer::training() const { return state_->options.training; }
std::vector<std::string> Optimizer::members() const { return state_->membership.members(); }

}  // namespace gradwire
