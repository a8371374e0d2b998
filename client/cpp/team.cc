// Implements Team and Client::NewTeam. "Shares" in docs/transports.md describes the calls.
#include "gradwire/team.h"

#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/cpp/exchange.h"
#include "client/cpp/notices.h"
#include "client/cpp/team_writes.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "common/wire/messages.h"
#include "common/wire/transport.h"
#include "gradwire/client.h"
#include "gradwire/v1/transport.pb.h"

namespace gradwire {
namespace {

// Each attempt may transfer a whole model, so only a few are made.
constexpr int kTeamAttempts = 5;

// Writes a rank's value or error as "CODE REASON TEXT".
std::string EncodeOutcome(const absl::StatusOr<std::string>& outcome) {
  const std::optional<Reason> reason = ReasonOf(outcome.status());
  return absl::StrCat(outcome.status().raw_code(), " ", reason ? NameOf(*reason) : "", " ",
                      outcome.ok() ? *outcome : outcome.status().message());
}

absl::StatusOr<std::string> DecodeOutcome(std::string_view message) {
  const std::vector<std::string_view> fields = absl::StrSplit(message, absl::MaxSplits(' ', 2));
  int code = 0;
  if (fields.size() != 3 || !absl::SimpleAtoi(fields[0], &code))
    return Error(Reason::kInvalidRequest, "the team's gather changed a message: return each whole");
  if (code == 0) return std::string(fields[2]);
  const std::optional<Reason> reason = ParseReason(fields[1]);
  return reason ? MakeError(*reason, fields[2])
                : absl::Status(static_cast<absl::StatusCode>(code), fields[2]);
}

// Fills in the ranges of `request`, and returns the flat targets that GetShare's parts fill.
absl::StatusOr<internal::Targets> AskForShares(const v1::TensorChunk& specs, bool fill_all,
                                               std::span<const MutableTensorView> shares,
                                               v1::GetShareRequest& request) {
  Layout held;
  GW_RETURN_IF_ERROR(wire::AddSpecs(specs, held));
  request.mutable_first()->Resize(specs.tensors_size(), 0);
  request.mutable_stop()->Resize(specs.tensors_size(), 0);
  GW_ASSIGN_OR_RETURN(const internal::Targets own, internal::Targets::Of(shares));
  std::vector<MutableTensorView> flat;
  for (size_t i = 0; i < shares.size(); ++i) {
    const TensorSpec& spec = own.layout[i].spec;
    const std::optional<uint32_t> found = held.Find(spec.name);
    if (own.layout[i].is_alias() || (!found && !fill_all)) continue;
    const TensorPart part = spec.part.value_or(TensorPart{spec.shape});
    if (!found || held[*found].spec.dtype != spec.dtype ||
        held[*found].spec.part.value_or(TensorPart()).shape != part.shape) {
      return Error(Reason::kTensorMismatch, "the server's model has no tensor ", Quoted(spec.name),
                   " that is ", FormatType(spec), ": build the model that was pushed");
    }
    const uint32_t owner = held[*found].owner;
    request.set_first(static_cast<int>(owner), part.first_element);
    request.set_stop(static_cast<int>(owner), part.first_element + own.layout[i].elements);
    flat.push_back({{held[owner].spec.name, spec.dtype, {own.layout[i].elements}}, own.bytes[i]});
  }
  return internal::Targets::Of(flat);
}

}  // namespace

class Team::State {
 public:
  State(std::shared_ptr<internal::Shards> shards, TeamOptions options)
      : shards_(std::move(shards)), options_(std::move(options)) {}

  absl::Status Start() {
    GW_ASSIGN_OR_RETURN(secret_, Agree(absl::StrCat(RandomId(), RandomId())));
    GW_ASSIGN_OR_RETURN(worker_, Agree(connection().options().worker));
    return absl::OkStatus();
  }

  // Returns rank 0's value, or the error of the first rank that has one.
  absl::StatusOr<std::string> Agree(const absl::StatusOr<std::string>& own) {
    GW_ASSIGN_OR_RETURN(std::vector<std::string> all, Gather(own));
    return std::move(all[0]);
  }
  absl::StatusOr<std::vector<std::string>> Gather(const absl::StatusOr<std::string>& own) {
    GW_ASSIGN_OR_RETURN(std::vector<std::string> all, options_.gather(EncodeOutcome(own)));
    size_ = all.size();
    if (options_.rank >= size_) {
      return Error(Reason::kInvalidRequest, "this is rank ", options_.rank,
                   ", but gather returned ", size_, " messages: return one for each rank");
    }
    for (std::string& message : all) {
      GW_ASSIGN_OR_RETURN(message, DecodeOutcome(message));
    }
    return all;
  }
  absl::Status AgreeOnStatus(const absl::Status& own) {
    return (own.ok() ? Agree(std::string()) : Agree(own)).status();
  }

  // Returns this rank's place, under a key that all the ranks now share.
  v1::TeamRank NewRank() {
    v1::TeamRank team;
    team.set_key(absl::StrCat(secret_, "-", ++keys_));
    team.set_rank(options_.rank);
    team.set_size(size_);
    return team;
  }

  // Uploads the shares in `sent`, has rank 0 make the call, and downloads the shares in `received`.
  template <typename Response, typename Request>
  absl::StatusOr<Response> Run(std::string_view method, Request request,
                               std::span<const TensorView> sent, Encoding encoding,
                               std::span<const MutableTensorView> received) {
    for (int attempt = 1;; ++attempt) {
      absl::StatusOr<Response> response = Try<Response>(method, request, sent, encoding, received);
      if (ReasonOf(response.status()) != Reason::kSharesGone || attempt == kTeamAttempts)
        return response;
      internal::MarkAsRetry(request);
    }
  }

  internal::TeamWrites& WritesTo(const ModelInfo& model) {
    return writes_.try_emplace(model.id, leads()).first->second;
  }
  // Returns this rank's share of each of `weights` that any rank has written to.
  absl::StatusOr<std::vector<internal::Written>> FindWrites(
      const ModelInfo& model, std::span<const MutableTensorView> weights) {
    GW_ASSIGN_OR_RETURN(const std::vector<std::string> marks,
                        Gather(WritesTo(model).Mark(weights)));
    if (std::ranges::count(marks, weights.size(), &std::string::size) != std::ssize(marks))
      return Error(Reason::kInvalidRequest, "list the same weights on every rank of the team");
    return WritesTo(model).Capture(weights, marks);
  }

  internal::StepNotices& notices() { return notices_; }
  const internal::Shards& shards() const { return *shards_; }
  internal::Connection& connection() const { return shards_->first(); }
  bool leads() const { return options_.rank == 0; }
  const std::string& worker() const { return worker_; }
  Encoding compression() const { return options_.compression; }

 private:
  template <typename Response, typename Request>
  absl::StatusOr<Response> Try(std::string_view method, const Request& request,
                               std::span<const TensorView> sent, Encoding encoding,
                               std::span<const MutableTensorView> received) {
    v1::TeamRank team = NewRank();
    if (!sent.empty()) GW_RETURN_IF_ERROR(AgreeOnStatus(Put(team, sent, encoding)));
    absl::StatusOr<std::string> led = std::string();
    if (leads()) led = Lead<Response>(method, request, sent.empty() ? "" : team.key());
    GW_ASSIGN_OR_RETURN(const std::string told, Agree(led));
    const std::pair<std::string_view, std::string_view> reply =
        absl::StrSplit(told, absl::MaxSplits(' ', 1));
    Response response;
    if (!response.ParseFromString(reply.second))
      return Error(Reason::kInvalidRequest, "make the same calls on every rank of the team");
    if constexpr (requires { response.chunk(); }) {
      team.set_key(reply.first);
      constexpr bool kFillsAll = std::is_same_v<Response, v1::PullResponse>;
      if (response.has_chunk())
        GW_RETURN_IF_ERROR(AgreeOnStatus(Get(team, response.chunk(), kFillsAll, received)));
    }
    return response;
  }

  absl::Status Put(const v1::TeamRank& team, std::span<const TensorView> sent,
                   Encoding encoding) const {
    internal::Outgoing outgoing({.compression = encoding});
    for (const TensorView& share : sent) {
      if (team.rank() == 0 || (share.spec.part && share.spec.alias_of.empty()))
        GW_RETURN_IF_ERROR(outgoing.Add(share));
    }
    v1::PutShareRequest request;
    *request.mutable_header()->mutable_team() = team;
    return outgoing
        .SendTo<v1::PutShareResponse>(connection(), "Transport/PutShare", 0,
                                      [&](internal::Call& /*call*/) { return request; })
        .status();
  }

  // Makes the call without its tensors. Returns the held reply's key, a space and the response.
  template <typename Response, typename Request>
  absl::StatusOr<std::string> Lead(std::string_view method, Request request,
                                   const std::string& shares) const {
    if constexpr (requires { request.chunk(); }) request.mutable_chunk()->set_last(true);
    return internal::Retries(connection()).Run([&]() -> absl::StatusOr<std::string> {
      // An abandoned attempt may still be answered, so each has a key of its own.
      const std::string key = absl::StrCat(RandomId(), RandomId());
      internal::Headers headers = {{wire::kHoldHeader, key}};
      if (!shares.empty()) headers.emplace_back(wire::kSharesHeader, shares);
      Response merged;
      const absl::Status status =
          internal::Call(connection(), method, nullptr, nullptr, std::move(headers))
              .ReadAll<Response>(request, [&](const Response& next) {
                merged.MergeFrom(next);
                return true;
              });
      internal::MarkAsRetry(request);
      GW_RETURN_IF_ERROR(status);
      return absl::StrCat(key, " ", merged.SerializeAsString());
    });
  }

  absl::Status Get(const v1::TeamRank& team, const v1::TensorChunk& specs, bool fill_all,
                   std::span<const MutableTensorView> received) const {
    v1::GetShareRequest request;
    *request.mutable_team() = team;
    GW_ASSIGN_OR_RETURN(const internal::Targets targets,
                        AskForShares(specs, fill_all, received, request));
    internal::Overwrite overwrite(std::nullopt);
    internal::Destination destination(targets, /*fill_all=*/false, overwrite);
    return internal::Retries(connection()).Run([&] {
      internal::Incoming incoming(destination, Shard());
      const auto on_message = [&](const v1::GetShareResponse& response) -> absl::StatusOr<bool> {
        GW_RETURN_IF_ERROR(incoming.Add(response.chunk()));
        return true;
      };
      return internal::Call(connection(), "Transport/GetShare")
          .ReadAll<v1::GetShareResponse>(request, on_message);
    });
  }

  const std::shared_ptr<internal::Shards> shards_;
  const TeamOptions options_;
  uint32_t size_ = 0;
  // Rank 0's secret and name.
  std::string secret_;
  std::string worker_;
  uint64_t keys_ = 0;
  // By the model's id.
  absl::node_hash_map<std::string, internal::TeamWrites> writes_;
  internal::StepNotices notices_;
};

absl::StatusOr<Team> Client::NewTeam(TeamOptions options) const {
  if (shards_->several() || !options.gather)
    return Error(Reason::kInvalidRequest, "a team needs `gather`, and one server, not shards");
  auto state = std::make_shared<Team::State>(shards_, std::move(options));
  GW_RETURN_IF_ERROR(state->Start());
  return Team(std::move(state));
}

absl::StatusOr<PushResult> Team::Push(std::string_view model, std::span<const TensorView> shares,
                                      const PushOptions& options) {
  v1::PushRequest request;
  *request.mutable_header() = internal::NewPushHeader(state_->connection(), options);
  request.mutable_header()->set_model(model);
  GW_ASSIGN_OR_RETURN(
      const auto response,
      state_->Run<v1::PushResponse>("Weights/Push", request, shares, options.compression, {}));
  PushResult result{response.accepted(), wire::FromProto(response.model())};
  if (!result.accepted) return result;
  for (const TensorView& share : shares)
    state_->WritesTo(result.model).NoteCurrent(share, /*of_step=*/false);
  return result;
}

absl::StatusOr<ModelInfo> Team::PullInto(std::string_view model,
                                         std::span<const MutableTensorView> shares) {
  v1::PullRequest request;
  request.set_model(model);
  request.set_worker(state_->worker());
  GW_ASSIGN_OR_RETURN(
      const auto response,
      state_->Run<v1::PullResponse>("Weights/Pull", request, {}, Encoding::kNone, shares));
  ModelInfo pulled = wire::FromProto(response.model());
  for (const MutableTensorView& share : shares)
    state_->WritesTo(pulled).NoteCurrent(share, /*of_step=*/false);
  return pulled;
}

absl::StatusOr<Membership> Team::JoinModel(std::string_view model) {
  v1::JoinRequest request;
  request.set_model(model);
  request.set_worker(state_->worker());
  *request.mutable_team() = state_->NewRank();
  // Rank 0 joins last, so that the team is a member once its call has been answered.
  const bool leads = state_->leads();
  if (leads) GW_RETURN_IF_ERROR(state_->AgreeOnStatus(absl::OkStatus()));
  absl::StatusOr<Membership> joined = Membership::Join(state_->shards(), request);
  GW_RETURN_IF_ERROR(state_->AgreeOnStatus(joined.status()));
  if (!leads) GW_RETURN_IF_ERROR(state_->AgreeOnStatus(absl::OkStatus()));
  return joined;
}

absl::StatusOr<StepResult> Team::Step(const ModelInfo& held, std::span<const TensorView> gradients,
                                      std::span<const MutableTensorView> weights,
                                      const StepOptions& options) {
  const v1::StepRequest request =
      NewStepRequest(state_->shards(), 0, held,
                     NewContributor(state_->connection(), options.weight, options.metrics), options,
                     Reply::kWait, state_->compression());
  GW_ASSIGN_OR_RETURN(const auto written, state_->FindWrites(held, weights));
  std::vector<TensorView> sent(gradients.begin(), gradients.end());
  for (const auto& each : written) {
    if (options.weight != 0) sent.push_back(each.ForStep(weights[each.tensor].spec));
  }
  GW_ASSIGN_OR_RETURN(
      const auto response,
      state_->Run<v1::StepResponse>("Reduce/Step", request, sent, state_->compression(), weights));
  const v1::StepResult& answer = response.result();
  StepResult result{static_cast<Outcome>(answer.outcome()), answer.reason(),
                    response.has_chunk() ? wire::FromProto(answer.model()) : held,
                    wire::FromProto(answer.round())};
  absl::flat_hash_set<std::string_view> current;
  for (const auto& spec : response.chunk().tensors()) current.insert(spec.name());
  if (options.weight != 0 && (result.applied() || result.outcome == Outcome::kAccepted)) {
    for (const auto& each : written) current.insert(weights[each.tensor].spec.name);
  }
  for (const MutableTensorView& share : weights) {
    if (current.contains(share.spec.name))
      state_->WritesTo(held).NoteCurrent(share, /*of_step=*/true);
  }
  if (result.model.version == held.version && result.outcome != Outcome::kAccepted) {
    // No step was applied, so the writes stay, as in Optimizer::Step.
    for (const auto& each : written)
      std::ranges::copy(each.values, weights[each.tensor].bytes.begin());
  }
  if (state_->leads()) state_->notices().Note(held.name, state_->worker(), result, options.weight);
  return result;
}

}  // namespace gradwire
