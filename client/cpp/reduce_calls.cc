#include "client/cpp/exchange.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

using internal::Context;
using internal::Retries;

absl::Status ReadHistory(internal::Connection& connection, std::string_view model,
                         uint64_t after_round, bool follow,
                         const std::function<bool(const RoundRecord&)>& on_round) {
  v1::HistoryRequest request;
  request.set_model(model);
  request.set_after_round(after_round);
  request.set_follow(follow);
  Retries retries(connection);
  const auto on_message = [&](const v1::HistoryResponse& response) {
    retries.NoteProgress();
    return std::ranges::all_of(response.rounds(), [&](const v1::RoundRecord& round) {
      request.set_after_round(round.number());
      return on_round(wire::FromProto(round));
    });
  };
  return retries.Run([&] {
    Context context(connection);
    return ReadAll(context, connection.reduce().History(context.get(), request), on_message);
  });
}

}  // namespace

absl::StatusOr<ConfigureResult> Client::Configure(std::string_view model, const Training& training,
                                                  bool replace) const {
  v1::ConfigureRequest request;
  request.set_model(model);
  *request.mutable_training() = wire::ToProto(training);
  request.set_replace(replace);
  GW_ASSIGN_OR_RETURN(
      const v1::ConfigureResponse response,
      Ask(*connection_, connection_->reduce(), &v1::Reduce::Stub::Configure, request));
  GW_ASSIGN_OR_RETURN(Training in_force, wire::FromProto(response.training()));
  return ConfigureResult{wire::FromProto(response.model()), std::move(in_force)};
}

absl::StatusOr<Snapshot> Client::GetOptimizerState(std::string_view model) const {
  v1::GetOptimizerStateRequest request;
  request.set_model(model);
  return Retries(*connection_).Run([&]() -> absl::StatusOr<Snapshot> {
    Snapshot state;
    internal::Incoming incoming(connection_->pool());
    const auto on_message =
        [&](const v1::GetOptimizerStateResponse& response) -> absl::StatusOr<bool> {
      if (response.has_model()) state.model = wire::FromProto(response.model());
      GW_RETURN_IF_ERROR(incoming.Add(response.chunk()));
      return true;
    };
    Context context(*connection_);
    GW_RETURN_IF_ERROR(ReadAll(
        context, connection_->reduce().GetOptimizerState(context.get(), request), on_message));
    state.tensors = incoming.TakeTensors();
    return state;
  });
}

absl::StatusOr<PushResult> Client::SetOptimizerState(std::string_view model,
                                                     std::span<const TensorView> state,
                                                     const Version& expected) const {
  internal::Outgoing outgoing(Encoding::kNone);
  GW_RETURN_IF_ERROR(outgoing.Add(state));
  v1::SetOptimizerStateRequest request;
  request.mutable_header()->set_model(model);
  *request.mutable_header()->mutable_expected() = wire::ToProto(expected);
  GW_ASSIGN_OR_RETURN(const v1::SetOptimizerStateResponse response,
                      outgoing.SendTo(*connection_, connection_->reduce(),
                                      &v1::Reduce::Stub::SetOptimizerState, request));
  return PushResult{response.accepted(), wire::FromProto(response.model())};
}

absl::StatusOr<Reduced> Client::AllReduce(std::string_view group,
                                          std::span<const TensorView> tensors,
                                          const AllReduceOptions& options) const {
  internal::Outgoing outgoing(options.compression);
  GW_RETURN_IF_ERROR(outgoing.Add(tensors));
  v1::AllReduceRequest request;
  v1::AllReduceHeader& header = *request.mutable_header();
  header.set_group(group);
  *header.mutable_contributor() = NewContributor(*connection_, options.weight, options.metrics);
  *header.mutable_round() = wire::ToProto(options.round);
  header.set_reply_encoding(
      static_cast<v1::Encoding>(options.reply_encoding.value_or(options.compression)));
  header.set_tag(options.tag);

  internal::Exchanges<v1::AllReduceRequest, v1::AllReduceResponse> call(
      *connection_, &v1::Reduce::Stub::AllReduce);
  return Retries(*connection_).Run([&]() -> absl::StatusOr<Reduced> {
    internal::Incoming incoming(connection_->pool());
    GW_ASSIGN_OR_RETURN(const v1::AllReduceResponse last, call.Run(request, outgoing, incoming));
    const v1::AllReduceResult& result = last.result();
    return Reduced{
        {static_cast<Outcome>(result.outcome()), result.reason(), wire::FromProto(result.round())},
        incoming.TakeTensors()};
  });
}

absl::StatusOr<std::vector<RoundRecord>> Client::History(std::string_view model,
                                                         uint64_t after_round) const {
  std::vector<RoundRecord> rounds;
  GW_RETURN_IF_ERROR(ReadHistory(*connection_, model, after_round, /*follow=*/false,
                                 [&](const RoundRecord& round) {
                                   rounds.push_back(round);
                                   return true;
                                 }));
  return rounds;
}

absl::Status Client::FollowHistory(std::string_view model,
                                   const std::function<bool(const RoundRecord&)>& on_round,
                                   uint64_t after_round) const {
  return ReadHistory(*connection_, model, after_round, /*follow=*/true, on_round);
}

}  // namespace gradwire
