// Implements Optimizer and Client::NewOptimizer. A "write" in this file is a change that the caller
// makes to its weights outside the optimizer, such as clamping.
#include "gradwire/optimizer.h"

#include <algorithm>
#include <deque>
#include <iostream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/early_step.h"
#include "client/cpp/exchange.h"
#include "client/cpp/pull.h"
#include "client/cpp/start.h"
#include "client/cpp/state_calls.h"
#include "client/cpp/writes.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "common/wire/chunks.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"

namespace gradwire {
namespace {

using internal::Writes;

// How long a worker that joins a running model waits to receive the other workers' writes.
constexpr Seconds kPatienceForWrites{30};
// The minimum time between two warnings that a worker's step was not counted.
constexpr std::chrono::seconds kQuiet{30};

void Warn(std::string_view message) { std::clog << absl::StrCat("gradwire: ", message, "\n"); }

// Returns true for synchronous training, where every worker is in every round with the same
// weights.
bool InStep(const OptimizerOptions& options) {
  return options.training.round.size != 1 && options.reply == Reply::kWait &&
         options.training.max_staleness.value_or(0) == 0;
}

// Returns the encoding in which steps receive their weights. The deltas of top-k are exact.
Encoding WeightsEncoding(const OptimizerOptions& options) {
  const Encoding asked = options.reply_encoding.value_or(options.compression);
  return asked == Encoding::kTopK ? Encoding::kNone : asked;
}

}  // namespace

struct Optimizer::State {
  ~State() {
    early.reset();
    SendLastWrites();
  }

  // Pulls the model into `weights`. Returns false if they already hold `pull.have` and it is still
  // the newest. Torn weights are always reloaded.
  absl::StatusOr<bool> Load(PullOptions pull) {
    if (torn) pull.have.reset();
    GW_ASSIGN_OR_RETURN(
        std::optional<Snapshot> pulled,
        internal::Pull(*shards, held.name, pull,
                       {.targets = &weights, .model_id = held.id, .trains = true, .torn = &torn}));
    if (!pulled) return false;
    NoteLoaded(std::move(pulled->model), pull.compression);
    return true;
  }

  // Records that `weights` have just been set to the version that `model` describes.
  void NoteLoaded(ModelInfo model, Encoding encoding) {
    held = std::move(model);
    residuals.Follow(held);
    rounded = encoding != Encoding::kNone;
    torn = false;
    writes.NoteAllCurrent();
  }

  // Fills in the worker, the phase and the request id of `order`, and sends it.
  absl::StatusOr<internal::Restored> Restore(internal::RestoreOrder order, v1::Phase phase);
  // Loads the weights of a run that other workers are already training, and warns about it.
  absl::Status AdoptServerWeights();
  // Sends the writes made since the last step. The server takes them only if no other member is
  // still training.
  void SendLastWrites();
  // Checks whether the caller's gradient was computed on usable weights, and returns "" if so.
  // Otherwise loads the server's weights, and returns why the gradient cannot be counted.
  absl::StatusOr<std::string> Prepare(const std::vector<Writes::Written>& written);
  // Sends the gradients and the writes to the current round, and receives the reply into `weights`.
  absl::StatusOr<StepResult> Exchange(std::span<const TensorView> gradients,
                                      const std::vector<Writes::Written>& written,
                                      const StepOptions& step);
  // Returns a step's first message to one shard.
  v1::StepRequest RequestFor(uint32_t shard, const v1::Contributor& contributor,
                             const StepOptions& step) const;
  // Warns that a step was not counted, at most once in each kQuiet period.
  void NoteUncounted(const StepResult& result);
  // Adds the gradients and the model's buffers to `outgoing`, in the order given by `ranks`.
  absl::Status AddContribution(std::span<const TensorView> gradients,
                               internal::Outgoing& outgoing) const;

  std::shared_ptr<internal::Shards> shards;
  Membership membership;
  OptimizerOptions options;
  internal::Targets weights;
  // The version that `weights` hold.
  ModelInfo held;
  // True if `weights` arrived compressed, and so only approximate that version.
  bool rounded = false;
  // True if `weights` may be a mix of versions, as after an interrupted reply.
  bool torn = false;
  // The weights whose gradients have been sparse, and those that the caller has written to since a
  // reply last replaced them.
  std::set<uint32_t> sparse;
  std::set<uint32_t> changed_here;
  // True until this worker first steps or restores a checkpoint.
  bool starting = true;
  // The number of rounds that this worker has taken part in.
  uint64_t rounds = 0;
  // A version, and how many restores this worker has sent while holding that version.
  std::pair<Version, int> restores;
  Writes writes{weights, !InStep(options) || WeightsEncoding(options) != Encoding::kNone};
  std::chrono::steady_clock::time_point quiet_until;
  // The number of uncounted steps whose warning was suppressed since the last warning.
  uint64_t unreported = 0;
  // True once the user has been told why a counted step was not taken as it was sent.
  bool has_explained = false;
  // The position of each of `weights` in the server's last reply. Gradients are sent in that order,
  // because with overlap each slice of the reply must wait for everything uploaded before it.
  std::vector<size_t> ranks = std::vector<size_t>(weights.layout.size());
  internal::Residuals residuals;
  internal::Exchanges<v1::StepRequest, v1::StepResponse> call{*shards, "Reduce/Step"};
  // The exchange that BeginStep has started, if any.
  std::unique_ptr<internal::EarlyStep> early;
};

absl::Status Optimizer::State::AddContribution(std::span<const TensorView> gradients,
                                               internal::Outgoing& outgoing) const {
  const Layout& layout = weights.layout;
  std::deque<TensorView> buffers;
  std::vector<std::pair<std::optional<uint32_t>, std::span<const TensorView>>> sent;
  while (!gradients.empty()) {
    const std::span<const TensorView> gradient = internal::FirstTensor(gradients);
    sent.emplace_back(layout.Find(gradient.back().spec.name), gradient);
    gradients = gradients.subspan(gradient.size());
  }
  for (uint32_t i = 0; i < layout.size(); ++i) {
    const TensorSpec& spec = layout[i].spec;
    if (!internal::IsSentWithGradients(spec)) continue;
    sent.emplace_back(i, std::span(&buffers.emplace_back(spec, weights.bytes[i]), 1));
  }
  std::ranges::stable_sort(sent, {}, [&](const auto& each) {
    const uint32_t owner = each.first ? layout[*each.first].owner : 0;
    return each.first ? std::pair(ranks[owner], owner) : std::pair(size_t{0}, owner);
  });
  for (const auto& [index, tensor] : sent) {
    GW_RETURN_IF_ERROR(outgoing.Add(
        tensor, index ? std::string_view(layout[layout[*index].owner].spec.name) : ""));
  }
  return absl::OkStatus();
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
  Warn(absl::StrCat("other workers are training model ", Quoted(held.name),
                    ", so this one joins them at step ", held.steps));
  return absl::OkStatus();
}

void Optimizer::State::SendLastWrites() {
  // During stack unwinding the caller may have left a write half done, so nothing is sent.
  if (rounds == 0 || torn || std::uncaught_exceptions() > 0) return;
  const std::vector<Writes::Written> written = writes.Find();
  // Weights loaded after training, such as the best checkpoint, must not replace the server's.
  if (written.empty() || writes.LookLoaded(written)) return;
  std::vector<TensorView> values;
  values.reserve(written.size());
  for (const Writes::Written& each : written)
    values.push_back({weights.layout[each.tensor].spec, each.values});
  internal::RestoreOrder order{.expected = held.version, .values = values, .retry = false};
  order.fields.set_keep_state(true);
  order.fields.set_steps(held.steps);
  order.fields.mutable_schedule()->insert(held.schedule.begin(), held.schedule.end());
  if (const absl::Status status = Restore(order, v1::PHASE_LEAVING).status(); !status.ok()) {
    Warn(absl::StrCat("weight changes made after this worker's last step were not saved to model ",
                      Quoted(held.name), ": ", status.message()));
  }
}

absl::StatusOr<std::string> Optimizer::State::Prepare(const std::vector<Writes::Written>& written) {
  if (torn) {
    GW_RETURN_IF_ERROR(Load({}).status());
    return "the gradient was computed on weights that an interrupted reply had only partly updated";
  }
  if (!std::exchange(starting, false) || held.steps == 0 || written.empty()) return "";
  internal::RestoreOrder question;
  question.fields.set_keep_state(true);
  GW_ASSIGN_OR_RETURN(const internal::Restored answer, Restore(question, v1::PHASE_STARTING));
  if (!answer.others_training) return "";
  GW_RETURN_IF_ERROR(AdoptServerWeights());
  return "the gradient was computed on weights that this worker loaded, but other workers are "
         "already training the model, so their weights were loaded instead";
}

void Optimizer::State::NoteUncounted(const StepResult& result) {
  const auto now = std::chrono::steady_clock::now();
  if (now < quiet_until) {
    ++unreported;
    return;
  }
  const std::string others =
      absl::StrCat(" Nor were ", unreported, " more since the last such message.");
  Warn(absl::StrCat("a step of model ", Quoted(held.name), " was not counted",
                    result.outcome == Outcome::kPartial ? " in full (" : " (",
                    NameOf(result.outcome), "): ", result.reason, ".",
                    unreported > 0 ? others : ""));
  quiet_until = now + kQuiet;
  unreported = 0;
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
  if (state->held.steps > 0 && InStep(options)) {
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

v1::StepRequest Optimizer::State::RequestFor(uint32_t shard, const v1::Contributor& contributor,
                                             const StepOptions& step) const {
  v1::StepRequest request = NewStepRequest(*shards, shard, held, contributor, step, options.reply,
                                           WeightsEncoding(options));
  v1::StepHeader& header = *request.mutable_header();
  header.set_seniority(rounds + 1);
  header.set_takes_deltas(options.training.sparse_steps);
  for (const uint32_t tensor : sparse) {
    if (!changed_here.contains(tensor)) header.add_takes_rows(weights.layout[tensor].spec.name);
  }
  return request;
}

absl::StatusOr<StepResult> Optimizer::State::Exchange(std::span<const TensorView> gradients,
                                                      const std::vector<Writes::Written>& written,
                                                      const StepOptions& step) {
  residuals.Follow(held);
  internal::Outgoing outgoing({.compression = options.compression,
                               .shards = shards->size(),
                               .overlap = options.training.round.overlap,
                               .residuals = &residuals,
                               .sends_drifts = options.sends_drifts});
  if (step.weight != 0) {
    GW_RETURN_IF_ERROR(AddContribution(gradients, outgoing));
    for (const Writes::Written& each : written) {
      GW_RETURN_IF_ERROR(
          outgoing.Add(each.ForStep(weights.layout), weights.layout[each.tensor].spec.name));
    }
  }
  for (const Writes::Written& each : written) changed_here.insert(each.tensor);
  for (const TensorView& gradient : gradients) {
    if (!IsRows(gradient.spec)) continue;
    if (const std::optional<uint32_t> index = weights.layout.Find(gradient.spec.name))
      sparse.insert(weights.layout[*index].owner);
  }
  const Encoding reply_encoding = WeightsEncoding(options);
  v1::Contributor contributor = NewContributor(shards->first(), step.weight, step.metrics);
  const auto header_for = [&](uint32_t shard) {
    return std::optional(RequestFor(shard, contributor, step));
  };
  internal::Overwrite overwrite(held.version.number);
  internal::Destination destination(weights, /*fill_all=*/false, overwrite);
  absl::StatusOr<std::vector<internal::StepExchanges::Answer>> answers;
  if (early && written.empty() && early->HasSent(gradients, RequestFor(0, contributor, step))) {
    answers = early->Confirm(step.metrics, residuals);
    // A shard may have counted the contribution, so another attempt must be its retry.
    contributor.set_request_id(early->contributor().request_id());
    *contributor.mutable_attempt() = early->contributor().attempt();
    contributor.mutable_attempt()->set_is_retry(true);
  }
  const bool was_early = answers.ok();
  // The answers refer to the early exchange.
  const std::unique_ptr<internal::EarlyStep> answered = was_early ? std::move(early) : nullptr;
  early.reset();
  if (!was_early && ReasonOf(answers.status()) != Reason::kRoundTimedOut)
    answers = call.Run(header_for, outgoing, destination);
  if (!answers.ok()) {
    residuals.Note(std::nullopt);
    torn = overwrite.begun();
    return overwrite.Explain(answers.status());
  }
  std::vector<AllReduceResult> results;
  std::vector<ModelInfo> parts;
  for (const auto& answer : *answers) {
    results.push_back(answer.result());
    parts.push_back(wire::FromProto(answer.last.result().model()));
  }
  AllReduceResult merged = internal::MergeShards(results, /*of_step=*/true);
  residuals.Note(merged.outcome);
  StepResult result{merged.outcome, std::move(merged.reason), internal::MergeShards(parts),
                    std::move(merged.round)};
  if (step.weight != 0 && (result.applied() || result.outcome == Outcome::kAccepted)) {
    for (const Writes::Written& each : written) writes.NoteCurrent(each.tensor);
  }
  const bool reloaded =
      !internal::AreSameVersion(parts) ||
      std::ranges::any_of(*answers, [](const auto& each) { return each.tensors->missed_delta(); });
  if (reloaded) {
    torn = true;
    GW_RETURN_IF_ERROR(Load({.compression = reply_encoding}).status());
    result.model = held;
  }
  const internal::Incoming& reply = *answers->front().tensors;
  if (!reply.complete()) return result;
  changed_here.clear();
  held = result.model;
  rounded = reply_encoding != Encoding::kNone;
  for (size_t i = 0; i < reply.whole().size(); ++i) {
    const std::string& name = reply.whole()[i].spec.name;
    const std::optional<uint32_t> index = weights.layout.Find(name);
    if (!index) continue;
    if (outgoing.overlaps() && !was_early) ranks[*index] = i;
    std::optional<uint64_t> checksum = reloaded ? std::nullopt : std::optional<uint64_t>(0);
    for (const auto& answer : *answers) {
      const std::optional<uint64_t> part = answer.tensors->checksum(name);
      checksum = checksum && part ? std::optional(*checksum + *part) : std::nullopt;
    }
    writes.NoteCurrent(*index, checksum);
  }
  return result;
}

absl::StatusOr<StepResult> Optimizer::Step(std::span<const TensorView> gradients,
                                           const StepOptions& options) {
  State& state = *state_;
  const absl::Cleanup withdraw = [&] { state.early.reset(); };
  GW_RETURN_IF_ERROR(state.membership.status());
  const std::vector<Writes::Written> written = state.writes.Find();
  StepResult result{.outcome = Outcome::kStale};
  GW_ASSIGN_OR_RETURN(result.reason, state.Prepare(written));
  result.model = state.held;
  if (result.reason.empty()) {
    for (const Writes::Written& each : written) {
      if (state.rounds > 0) state.writes.MarkWrittenBetweenSteps(each.tensor);
    }
    const Version before = state.held.version;
    GW_ASSIGN_OR_RETURN(result, state.Exchange(gradients, written, options));
    if (result.model.version == before && result.outcome != Outcome::kAccepted) {
      // No step was applied, so put back the caller's writes, which the reply may have overwritten.
      // They would also survive a skipped step in single-process training.
      for (const Writes::Written& each : written)
        std::ranges::copy(each.values, state.weights.bytes[each.tensor].begin());
    }
  }
  if (result.outcome != Outcome::kStale && result.outcome != Outcome::kFinished) {
    ++state.rounds;
    state.membership.NoteTraining();
  }
  const bool as_asked = result.applied() || result.outcome == Outcome::kAccepted ||
                        (options.weight == 0 && result.outcome == Outcome::kSkipped);
  if (!as_asked) state.NoteUncounted(result);
  if (result.applied() && !result.reason.empty() && !std::exchange(state.has_explained, true))
    Warn(absl::StrCat("in model ", Quoted(state.held.name), ", ", result.reason));
  return result;
}

absl::Status Optimizer::BeginStep(std::span<const std::string> gradients,
                                  const StepOptions& options) {
  State& state = *state_;
  state.early.reset();
  const Layout& layout = state.weights.layout;
  std::vector<uint32_t> order;
  std::vector<bool> named(layout.size());
  for (const std::string& name : gradients) {
    const std::optional<uint32_t> index = layout.Find(name);
    if (!index || layout[*index].spec.is_buffer || named[layout[*index].owner]) {
      return Error(Reason::kTensorMismatch, "BeginStep names ", Quoted(name),
                   ", which is no parameter of this model, or is named twice: name each one once");
    }
    named[order.emplace_back(layout[*index].owner)] = true;
  }
  // A provisional round holds up the model, which other asynchronous workers need.
  const bool may_wait = InStep(state.options) || state.membership.members().size() == 1;
  if (!state.options.training.round.overlap || !may_wait || state.starting || state.torn ||
      options.weight == 0 || order.empty()) {
    return absl::OkStatus();
  }
  const v1::Contributor who = internal::NewContributor(state.shards->first(), options.weight, {});
  std::vector<v1::StepRequest> requests;
  requests.reserve(state.shards->size());
  for (uint32_t shard = 0; shard < state.shards->size(); ++shard)
    requests.push_back(state.RequestFor(shard, who, options));
  GW_ASSIGN_OR_RETURN(
      state.early,
      internal::EarlyStep::Begin(*state.shards, state.weights, std::move(order),
                                 std::move(requests), state.options.compression, state.residuals));
  return absl::OkStatus();
}

void Optimizer::Offer(const TensorView& gradient) {
  if (state_->early) state_->early->Offer(gradient);
}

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
  const Writes before = state.writes;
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
