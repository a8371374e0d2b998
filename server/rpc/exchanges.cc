#include "server/rpc/exchanges.h"

#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"
#include "server/reduce/settings.h"
#include "server/rpc/sender.h"
#include "server/rpc/state_calls.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

absl::StatusOr<Contributor> ContributorOf(const v1::Contributor& message) {
  Contributor who{.worker = message.worker(),
                  .request_id = message.request_id(),
                  .weight = message.has_weight() ? message.weight() : 1,
                  .metrics = {message.metrics().begin(), message.metrics().end()}};
  GW_RETURN_IF_ERROR(CheckContributor(who));
  return who;
}

// Waits for memory, and then reads the bytes. `extra` is reserved with them.
Task<absl::Status> Stage(Call& call, Upload& upload, Account& account, uint64_t extra,
                         Contribution& contribution) {
  const Layout& sent = *contribution.sent.layout;
  const Time began = Clock::now();
  GW_CO_ASSIGN_OR_RETURN(contribution.reservation,
                         co_await call.Wait(account.Reserve(
                             Contribution::BytesToStage(sent) + extra, Claimant::kUpload,
                             "the contribution of " + contribution.who.worker)));
  call.metrics().memory_wait.Observe(Seconds(Clock::now() - began).count());
  contribution.sent.tensors.resize(sent.size());
  co_return co_await upload.ReadBytes(sent, [&](const Run& run) {
    contribution.Stage(run);
    return absl::OkStatus();
  });
}

absl::StatusOr<std::shared_ptr<Trainer>> TrainerFor(Backend& backend,
                                                    const v1::StepHeader& header) {
  GW_ASSIGN_OR_RETURN(const ModelStore::Found found, backend.models.Find(header.model()));
  const ModelInfo& model = found.snapshot->info;
  if (!header.model_id().empty() && header.model_id() != model.id)
    return wire::ModelReplaced(header.model());
  if (header.base().number() > 0 && header.base().number() <= model.version.number) {
    backend.calls.metrics().staleness.Observe(
        static_cast<double>(model.version.number - header.base().number()));
  }
  return ConfiguredTrainer(backend, found.model);
}

Task<absl::StatusOr<Answer>> AwaitAnswer(Call& call, AnswerFuture future) {
  const Time began = Clock::now();
  absl::StatusOr<Answer> answer = co_await call.Wait(std::move(future));
  call.metrics().round_wait.Observe(Seconds(Clock::now() - began).count());
  if (answer.ok()) call.metrics().Count(answer->fate.outcome);
  co_return answer;
}

absl::Status MatchToCurrent(const Model& model, Contribution& contribution) {
  const SnapshotPtr current = model.current();
  if (!current) return ModelNotFound(model.name());
  contribution.table = current->bundle->contents().layout;
  GW_ASSIGN_OR_RETURN(contribution.places,
                      MatchToModel(*contribution.sent.layout, *contribution.table));
  return absl::OkStatus();
}

Task<absl::StatusOr<Answer>> Contribute(Backend& backend, StepCall& call,
                                        const v1::StepHeader& header) {
  Contribution contribution;
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, TrainerFor(backend, header));
  GW_CO_ASSIGN_OR_RETURN(contribution.who, ContributorOf(header.contributor()));
  GW_CO_ASSIGN_OR_RETURN(contribution.groups, wire::FromProto(header.groups()));
  Upload upload(call, backend.max_tensors);
  GW_CO_ASSIGN_OR_RETURN(contribution.sent.layout, co_await upload.ReadSpecs(trainer->staging()));
  GW_CO_RETURN_IF_ERROR(MatchToCurrent(trainer->model(), contribution));
  GW_CO_RETURN_IF_ERROR(co_await Stage(call, upload, trainer->staging(), 0, contribution));
  co_return co_await AwaitAnswer(
      call, trainer->Contribute(std::move(contribution), static_cast<Reply>(header.reply()),
                                wire::VersionIf(header.has_base(), header.base())));
}

Task<absl::StatusOr<Answer>> Contribute(Backend& backend, AllReduceCall& call,
                                        const v1::AllReduceHeader& header) {
  Contribution contribution;
  const Group::Order order{header.tag(), wire::FromProto(header.round())};
  GW_CO_ASSIGN_OR_RETURN(contribution.who, ContributorOf(header.contributor()));
  GW_CO_RETURN_IF_ERROR(CheckLabel("the tag", order.tag));
  GW_CO_RETURN_IF_ERROR(CheckPolicy(order.policy));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Group> group,
                         backend.reducers.FindGroup(header.group()));
  Account& account = backend.memory.general();
  Upload upload(call, backend.max_tensors);
  GW_CO_ASSIGN_OR_RETURN(contribution.sent.layout, co_await upload.ReadSpecs(account));
  GW_CO_ASSIGN_OR_RETURN(const uint64_t room,
                         Group::RoomForResult(order, contribution.who, *contribution.sent.layout,
                                              backend.memory.limit()));
  GW_CO_RETURN_IF_ERROR(co_await Stage(call, upload, account, room, contribution));
  Reservation for_result = contribution.reservation.Split(room);
  co_return co_await AwaitAnswer(
      call, group->Contribute(order, std::move(contribution), std::move(for_result)));
}

template <typename Result>
void SetResult(const Answer& answer, Result& result) {
  result.set_outcome(static_cast<v1::Outcome>(answer.fate.outcome));
  result.set_reason(answer.fate.reason);
  if (answer.round) *result.mutable_round() = wire::ToProto(*answer.round);
  if constexpr (std::is_same_v<Result, v1::StepResult>) {
    *result.mutable_model() = wire::ToProto(*answer.model);
  }
}

template <typename CallType>
Task<absl::Status> ServeExchanges(Backend& backend, CallType& call) {
  for (bool first = true;; first = false) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await ReadHeader(call, first));
    if (!more) co_return absl::OkStatus();
    const auto header = std::move(*call.request().mutable_header());
    GW_CO_ASSIGN_OR_RETURN(const Answer answer, co_await Contribute(backend, call, header));
    const auto set_result = [&] { SetResult(answer, *call.response().mutable_result()); };
    if (answer.tensors) {
      Sender sender(call, *answer.tensors, header.reply_encoding(), backend.memory);
      GW_CO_RETURN_IF_ERROR(co_await sender.SendTo(call, set_result));
    } else {
      set_result();
      GW_CO_RETURN_IF_ERROR(co_await call.Write());
    }
  }
}

}  // namespace

Task<absl::Status> ServeStep(Backend& backend, StepCall& call) {
  return ServeExchanges(backend, call);
}

Task<absl::Status> ServeAllReduce(Backend& backend, AllReduceCall& call) {
  return ServeExchanges(backend, call);
}

}  // namespace gradwire::server
