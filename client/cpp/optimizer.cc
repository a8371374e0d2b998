#include "gradwire/optimizer.h"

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

}  // namespace

struct Optimizer::State {
  std::shared_ptr<internal::Connection> connection;
  Membership membership;
  OptimizerOptions options;
  internal::Targets weights;
  // The version that `weights` hold.
  ModelInfo held;
  internal::Exchanges<v1::StepRequest, v1::StepResponse> call{*connection, &v1::Reduce::Stub::Step};
};

absl::StatusOr<Optimizer> Client::NewOptimizer(std::string_view model,
                                               std::vector<MutableTensorView> weights,
                                               const OptimizerOptions& options) const {
  GW_ASSIGN_OR_RETURN(internal::Targets targets, internal::Targets::Of(weights));
  // Before the pull, so that an elastic round cannot leave this worker behind from the start.
  GW_ASSIGN_OR_RETURN(Membership membership, JoinModel(model));
  GW_ASSIGN_OR_RETURN(PushResult start, PushOrLoad(model, weights,
                                                   {.expected = Version{},
                                                    .metadata = options.metadata,
                                                    .keep_versions = options.keep_versions}));
  GW_ASSIGN_OR_RETURN(ConfigureResult configured,
                      Configure(model, options.training, options.replace));
  GW_RETURN_IF_ERROR(CheckAgreement(model, options.training, configured.training));
  std::unique_ptr<Optimizer::State> state(new Optimizer::State{
      connection_, std::move(membership), options, std::move(targets), std::move(start.model)});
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
  internal::Outgoing outgoing(state.options.compression);
  if (options.weight != 0) {
    GW_RETURN_IF_ERROR(outgoing.Add(gradients));
    for (size_t i = 0; i < state.weights.layout.size(); ++i) {
      const TensorSpec& spec = state.weights.layout[i].spec;
      if (!spec.is_buffer || !spec.alias_of.empty() || !IsReducible(spec.dtype)) continue;
      GW_RETURN_IF_ERROR(outgoing.Add({spec, state.weights.bytes[i]}));
    }
  }
  v1::StepRequest request;
  v1::StepHeader& header = *request.mutable_header();
  header.set_model(state.held.name);
  header.set_model_id(state.held.id);
  *header.mutable_contributor() =
      NewContributor(*state.connection, options.weight, options.metrics);
  *header.mutable_base() = wire::ToProto(state.held.version);
  header.set_reply(static_cast<v1::Reply>(state.options.reply));
  header.set_reply_encoding(
      static_cast<v1::Encoding>(state.options.reply_encoding.value_or(state.options.compression)));
  *header.mutable_groups() = wire::ToProto(options.groups);

  return internal::Retries(*state.connection).Run([&]() -> absl::StatusOr<StepResult> {
    internal::Incoming incoming(state.weights, /*fill_all=*/false);
    GW_ASSIGN_OR_RETURN(const v1::StepResponse last, state.call.Run(request, outgoing, incoming));
    const v1::StepResult& message = last.result();
    StepResult result{static_cast<Outcome>(message.outcome()), message.reason(),
                      wire::FromProto(message.model()), wire::FromProto(message.round())};
    if (incoming.complete()) state.held = result.model;
    return result;
  });
}

absl::StatusOr<bool> Optimizer::Pull() {
  State& state = *state_;
  GW_ASSIGN_OR_RETURN(std::optional<Snapshot> pulled,
                      internal::Pull(*state.connection, state.held.name,
                                     {.have = state.held.version}, &state.weights, state.held.id));
  if (pulled) state.held = std::move(pulled->model);
  return pulled.has_value();
}

const Version& Optimizer::version() const { return state_->held.version; }
uint64_t Optimizer::steps() const { return state_->held.steps; }
const Training& Optimizer::training() const { return state_->options.training; }
std::vector<std::string> Optimizer::members() const { return state_->membership.members(); }

}  // namespace gradwire
