#include "gradwire/optimizer.h"

#include <algorithm>
#include <deque>

#include "client/cpp/exchange.h"
#include "client/cpp/pull.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"

namespace gradwire {
namespace {

// The server itself compares the algorithms, the groups and the round policy.
absl::Status CheckAgreement(std::string_view model, const Training& ours, const Training& theirs) {
  const std::string_view setting = ours.clip_norm != theirs.clip_norm           ? "clip_norm"
                                   : ours.max_steps != theirs.max_steps         ? "max_steps"
                                   : ours.max_staleness != theirs.max_staleness ? "max_staleness"
                                                                                : "";
  if (setting.empty()) return absl::OkStatus();
  return Error(Reason::kSettingsConflict, "model ", Quoted(model),
               " is configured already, with another ", setting,
               ": use the same settings, or set replace to change them");
}

absl::StatusOr<ModelInfo> CreateOrLoad(const Client& client, const internal::Shards& shards,
                                       std::string_view model,
                                       const std::vector<MutableTensorView>& weights,
                                       const OptimizerOptions& options) {
  const std::vector<TensorView> sources(weights.begin(), weights.end());
  PushOptions push{
      .expected = Version{}, .metadata = options.metadata, .keep_versions = options.keep_versions};
  while (true) {
    GW_ASSIGN_OR_RETURN(PushResult pushed, client.Push(model, sources, push));
    if (pushed.accepted) return std::move(pushed.model);
    absl::flat_hash_set<std::string> buffers;
    ModelInfo loaded;
    const auto place = [&](const ModelInfo& info, std::span<const TensorSpec> specs) {
      loaded = info;
      buffers.clear();
      for (const TensorSpec& spec : specs) {
        if (spec.is_buffer) buffers.insert(spec.name);
      }
      return weights;
    };
    GW_RETURN_IF_ERROR(
        internal::Pull(shards, model, {}, {.place = place, .trains = true}).status());
    const auto is_marked = [&](const TensorView& ours) {
      return !ours.spec.is_buffer || buffers.contains(ours.spec.name);
    };
    if (std::ranges::all_of(sources, is_marked)) return loaded;
    // It came from a file, which cannot tell buffers from parameters.
    push.expected = loaded.version;
    push.metadata = loaded.metadata;
  }
}

}  // namespace

struct Optimizer::State {
  // Fills `weights`, unless they hold `have`. False if they do.
  absl::StatusOr<bool> Load(const PullOptions& pull) {
    GW_ASSIGN_OR_RETURN(std::optional<Snapshot> pulled,
                        internal::Pull(*shards, held.name, pull,
                                       {.targets = &weights, .model_id = held.id, .trains = true}));
    if (!pulled) return false;
    held = std::move(pulled->model);
    rounded = pull.compression != Encoding::kNone;
    return true;
  }

  absl::Status AddContribution(std::span<const TensorView> gradients,
                               internal::Outgoing& outgoing) const;

  std::shared_ptr<internal::Shards> shards;
  Membership membership;
  OptimizerOptions options;
  internal::Targets weights;
  // The version that `weights` hold.
  ModelInfo held;
  // They came compressed, and so are not quite those of that version.
  bool rounded = false;
  uint64_t rounds = 0;
  // The place of each of `weights` in the server's last reply. With overlap, a slice waits for all
  // that is sent before it, so gradients go in that order.
  std::vector<size_t> ranks = std::vector<size_t>(weights.layout.size());
  internal::Residuals residuals;
  internal::Exchanges<v1::StepRequest, v1::StepResponse> call{*shards, &v1::Reduce::Stub::Step};
};

absl::Status Optimizer::State::AddContribution(std::span<const TensorView> gradients,
                                               internal::Outgoing& outgoing) const {
  const Layout& layout = weights.layout;
  std::deque<TensorView> buffers;
  std::vector<std::pair<std::optional<uint32_t>, const TensorView*>> sent;
  for (const TensorView& gradient : gradients)
    sent.emplace_back(layout.Find(gradient.spec.name), &gradient);
  for (uint32_t i = 0; i < layout.size(); ++i) {
    const TensorSpec& spec = layout[i].spec;
    if (!spec.is_buffer || !spec.alias_of.empty() || !IsReducible(spec.dtype)) continue;
    sent.emplace_back(i, &buffers.emplace_back(spec, weights.bytes[i]));
  }
  std::ranges::stable_sort(sent, {}, [&](const auto& each) {
    const uint32_t owner = each.first ? layout[*each.first].owner : 0;
    return each.first ? std::pair(ranks[owner], owner) : std::pair(size_t{0}, owner);
  });
  for (const auto& [index, tensor] : sent) {
    GW_RETURN_IF_ERROR(outgoing.Add(
        *tensor, index ? std::string_view(layout[layout[*index].owner].spec.name) : ""));
  }
  return absl::OkStatus();
}

absl::StatusOr<Optimizer> Client::NewOptimizer(std::string_view model,
                                               std::vector<MutableTensorView> weights,
                                               const OptimizerOptions& options) const {
  GW_ASSIGN_OR_RETURN(internal::Targets targets, internal::Targets::Of(weights));
  // Before the pull, so that an elastic round cannot leave this worker behind from the start.
  GW_ASSIGN_OR_RETURN(Membership membership, JoinModel(model));
  GW_ASSIGN_OR_RETURN(ModelInfo start, CreateOrLoad(*this, *shards_, model, weights, options));
  std::unique_ptr<Optimizer::State> state(new Optimizer::State{
      shards_, std::move(membership), options, std::move(targets), std::move(start)});
  GW_ASSIGN_OR_RETURN(ConfigureResult configured,
                      Configure(model, options.training, options.replace));
  GW_RETURN_IF_ERROR(CheckAgreement(model, options.training, configured.training));
  state->options.training = std::move(configured.training);
  return Optimizer(std::move(state));
}

Optimizer::Optimizer(std::unique_ptr<State> state) : state_(std::move(state)) {}
Optimizer::Optimizer(Optimizer&&) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&&) noexcept = default;
Optimizer::~Optimizer() = default;

absl::StatusOr<StepResult> Optimizer::Step(std::span<const TensorView> gradients,
                                           const StepOptions& options) {
  State& state = *state_;
  GW_RETURN_IF_ERROR(state.membership.status());
  const internal::Shards& shards = *state.shards;
  internal::Outgoing outgoing({.compression = state.options.compression,
                               .shards = shards.size(),
                               .overlap = state.options.training.round.overlap,
                               .residuals = &state.residuals});
  if (options.weight != 0) GW_RETURN_IF_ERROR(state.AddContribution(gradients, outgoing));
  const Encoding reply_encoding = state.options.reply_encoding.value_or(state.options.compression);
  const v1::Contributor contributor =
      NewContributor(shards.first(), options.weight, options.metrics);
  const auto header_for = [&](uint32_t shard) {
    v1::StepRequest request;
    v1::StepHeader& header = *request.mutable_header();
    header.set_model(shards.NameOn(shard, state.held.name));
    header.set_model_id(shards.IdOn(shard, state.held.id));
    *header.mutable_contributor() = contributor;
    *header.mutable_base() = wire::ToProto(shards.VersionOn(shard, state.held.version));
    header.set_reply(static_cast<v1::Reply>(options.reply.value_or(state.options.reply)));
    header.set_reply_encoding(static_cast<v1::Encoding>(reply_encoding));
    *header.mutable_groups() = wire::ToProto(options.groups);
    header.set_seniority(state.rounds + 1);
    return std::optional(std::move(request));
  };
  internal::Destination destination(state.weights, /*fill_all=*/false);
  auto exchanged = state.call.Run(header_for, outgoing, destination);
  if (!exchanged.ok()) state.residuals.Note(std::nullopt);
  GW_ASSIGN_OR_RETURN(const auto answers, std::move(exchanged));
  std::vector<AllReduceResult> results;
  std::vector<ModelInfo> parts;
  for (const auto& answer : answers) {
    results.push_back(answer.result());
    parts.push_back(wire::FromProto(answer.last.result().model()));
  }
  AllReduceResult joined = internal::Join(results);
  state.residuals.Note(joined.outcome);
  if (joined.outcome != Outcome::kStale && joined.outcome != Outcome::kFinished) ++state.rounds;
  StepResult result{joined.outcome, std::move(joined.reason), internal::Join(parts),
                    std::move(joined.round)};
  if (!internal::Match(parts)) {
    GW_RETURN_IF_ERROR(state.Load({.compression = reply_encoding}).status());
    result.model = state.held;
  }
  const internal::Incoming& reply = *answers[0].tensors;
  if (!reply.complete()) return result;
  state.held = result.model;
  state.rounded = reply_encoding != Encoding::kNone;
  for (size_t i = 0; outgoing.overlaps() && i < reply.whole().size(); ++i) {
    if (const auto index = state.weights.layout.Find(reply.whole()[i].spec.name))
      state.ranks[*index] = i;
  }
  return result;
}

absl::StatusOr<bool> Optimizer::Pull(Seconds wait) {
  GW_ASSIGN_OR_RETURN(const bool loaded,
                      state_->Load({.have = state_->held.version, .wait = wait}));
  return state_->rounded ? state_->Load({}) : loaded;
}

const Version& Optimizer::version() const { return state_->held.version; }
uint64_t Optimizer::steps() const { return state_->held.steps; }
const Training& Optimizer::training() const { return state_->options.training; }
std::vector<std::string> Optimizer::members() const { return state_->membership.members(); }

}  // namespace gradwire
