// Implements the methods of Optimizer that take a step.
#include <algorithm>
#include <deque>

#include "absl/cleanup/cleanup.h"
#include "client/cpp/nan_spreader.h"
#include "client/cpp/optimizer_impl.h"
#include "common/base/epochs.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"

namespace gradwire {

absl::StatusOr<std::string> Optimizer::State::Prepare(const WriteList& written) {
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

absl::Status Optimizer::State::AddContribution(std::span<const TensorView> gradients,
                                               const WriteList& written,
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
    return each.first ? std::pair(reply_order[owner], owner) : std::pair(size_t{0}, owner);
  });
  for (const auto& [index, tensor] : sent) {
    GW_RETURN_IF_ERROR(outgoing.Add(
        tensor, index ? std::string_view(layout[layout[*index].owner].spec.name) : ""));
  }
  for (const auto& each : written)
    GW_RETURN_IF_ERROR(
        outgoing.Add(each.ForStep(layout[each.tensor].spec), layout[each.tensor].spec.name));
  return absl::OkStatus();
}

v1::StepRequest Optimizer::State::RequestFor(uint32_t shard, const v1::Contributor& contributor,
                                             const StepOptions& step) const {
  v1::StepRequest request =
      NewStepRequest(*shards, shard, held, contributor, step, options.reply, WeightsEncoding());
  v1::StepHeader& header = *request.mutable_header();
  header.set_seniority(rounds + 1);
  header.set_takes_deltas(options.training.sparse_steps);
  for (const uint32_t tensor : sparse) {
    if (!changed_here.contains(tensor)) header.add_takes_rows(weights.layout[tensor].spec.name);
  }
  return request;
}

absl::StatusOr<StepResult> Optimizer::State::Exchange(std::span<const TensorView> gradients,
                                                      const WriteList& written,
                                                      const StepOptions& step) {
  residuals.Follow(held);
  internal::NanSpreader nans;
  if (step.weight != 0) gradients = nans.Spread(gradients, shards->size());
  internal::Outgoing outgoing({.compression = options.compression,
                               .shards = shards->size(),
                               .overlap = options.training.round.overlap,
                               .residuals = &residuals,
                               .sends_drifts = options.sends_drifts});
  if (step.weight != 0) GW_RETURN_IF_ERROR(AddContribution(gradients, written, outgoing));
  for (const auto& each : written) changed_here.insert(each.tensor);
  for (const TensorView& gradient : gradients) {
    if (!IsRows(gradient.spec)) continue;
    if (const std::optional<uint32_t> index = weights.layout.Find(gradient.spec.name))
      sparse.insert(weights.layout[*index].owner);
  }
  v1::Contributor contributor = NewContributor(shards->first(), step.weight, step.metrics);
  const auto header_for = [&](uint32_t shard) {
    return std::optional(RequestFor(shard, contributor, step));
  };
  internal::Overwrite overwrite(held.version.number);
  internal::Destination destination(weights, /*fill_all=*/false, overwrite);
  absl::StatusOr<Answers> answers;
  if (early && written.empty() && early->HasSent(gradients, RequestFor(0, contributor, step)))
    answers = early->Confirm(contributor, residuals);
  if (!answers.ok()) {
    early.reset();
    if (ReasonOf(answers.status()) != Reason::kRoundTimedOut)
      answers = calls.Run(header_for, outgoing, destination);
  }
  if (!answers.ok()) {
    residuals.Note(std::nullopt);
    torn = overwrite.begun();
    return overwrite.Explain(answers.status());
  }
  return NoteAnswers(*answers, std::span(written).first(step.weight != 0 ? written.size() : 0));
}

absl::StatusOr<StepResult> Optimizer::State::NoteAnswers(const Answers& answers,
                                                         std::span<const internal::Written> sent) {
  std::vector<ModelInfo> parts;
  parts.reserve(answers.size());
  for (const auto& answer : answers) parts.push_back(wire::FromProto(answer.last.result().model()));
  AllReduceResult merged =
      internal::MergeShards(internal::StepExchanges::ResultsOf(answers), /*of_step=*/true);
  residuals.Note(merged.outcome);
  StepResult result{merged.outcome, std::move(merged.reason), internal::MergeShards(parts),
                    std::move(merged.round)};
  if (result.applied() || result.outcome == Outcome::kAccepted) {
    for (const auto& each : sent) writes.NoteCurrent(each.tensor);
  }
  const bool reloaded =
      !internal::AreSameVersion(parts) ||
      std::ranges::any_of(answers, [](const auto& each) { return each.tensors->missed_delta(); });
  if (reloaded) {
    torn = true;
    GW_RETURN_IF_ERROR(Load({.compression = WeightsEncoding()}).status());
    for (uint32_t shard = 0; shard < shards->size(); ++shard) {
      if (!IsUndoneIn(shards->IdOn(shard, held.version.epoch), parts[shard].version)) continue;
      result.outcome = Outcome::kStale;
      result.reason = "the shards have gone back to a checkpoint";
      result.round = {};
    }
    result.model = held;
  }
  const internal::Incoming& reply = *answers.front().tensors;
  if (!reply.complete()) return result;
  changed_here.clear();
  held = result.model;
  rounded = WeightsEncoding() != Encoding::kNone;
  for (size_t i = 0; i < reply.whole().size(); ++i) {
    const std::string& name = reply.whole()[i].spec.name;
    const std::optional<uint32_t> index = weights.layout.Find(name);
    if (!index) continue;
    // A provisional reply only repeats the order of its upload.
    if (options.training.round.overlap && !early) reply_order[*index] = i;
    std::optional<uint64_t> checksum = reloaded ? std::nullopt : std::optional<uint64_t>(0);
    for (const auto& answer : answers) {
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
  const State::WriteList written = state.writes.Find();
  StepResult result{.outcome = Outcome::kStale};
  GW_ASSIGN_OR_RETURN(result.reason, state.Prepare(written));
  result.model = state.held;
  if (result.reason.empty()) {
    for (const auto& each : written) {
      if (state.rounds > 0) state.writes.MarkWrittenBetweenSteps(each.tensor);
    }
    const Version before = state.held.version;
    GW_ASSIGN_OR_RETURN(result, state.Exchange(gradients, written, options));
    if (result.model.version == before && result.outcome != Outcome::kAccepted) {
      // No step was applied, so put back the caller's writes, which the reply may have overwritten.
      // They would also survive a skipped step in single-process training.
      for (const auto& each : written)
        std::ranges::copy(each.values, state.weights.bytes[each.tensor].begin());
    }
  }
  if (result.outcome != Outcome::kStale && result.outcome != Outcome::kFinished) {
    ++state.rounds;
    state.membership.NoteTraining();
  }
  state.notices.Note(state.held.name, state.shards->first().options().worker, result,
                     options.weight);
  return result;
}

absl::Status Optimizer::BeginStep(std::span<const std::string> gradients,
                                  const StepOptions& options) {
  State& state = *state_;
  state.early.reset();
  GW_ASSIGN_OR_RETURN(std::vector<uint32_t> order,
                      internal::EarlyStep::OrderOf(state.weights.layout, gradients));
  // A provisional round holds up the model, which other asynchronous workers need.
  const bool may_wait = state.IsSynchronous() || state.membership.members().size() == 1;
  if (!state.options.training.round.overlap || !may_wait || state.starting || state.torn ||
      options.weight == 0 || order.empty()) {
    return absl::OkStatus();
  }
  state.residuals.Follow(state.held);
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

}  // namespace gradwire
