#include "server/rpc/state_calls.h"

#include "common/base/text.h"
#include "common/wire/errors.h"
#include "common/wire/messages.h"
#include "server/rpc/change_counter.h"
#include "server/rpc/checkpoint_calls.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

static_assert(static_cast<int>(Phase::kLeaving) == v1::PHASE_LEAVING);

absl::StatusOr<RestoreOrder> RestoreOrderOf(const v1::SetOptimizerStateHeader& header) {
  const v1::Restore& restore = header.restore();
  // The worker's name is left out, because workers that restore the same file share one id.
  GW_ASSIGN_OR_RETURN(RequestId request, RequestIdOf("", restore.request_id(), restore.attempt()));
  RestoreOrder order{.expected = wire::VersionIf(header.has_expected(), header.expected()),
                     .worker = restore.worker(),
                     .phase = static_cast<Phase>(restore.phase()),
                     .request = std::move(request),
                     .keep_state = restore.keep_state(),
                     .whole = restore.whole(),
                     .steps = restore.has_steps() ? std::optional(restore.steps()) : std::nullopt,
                     .schedule = {restore.schedule().begin(), restore.schedule().end()},
                     .metadata = {restore.metadata().begin(), restore.metadata().end()},
                     .refreshes = restore.refreshes()};
  if (header.has_restore()) GW_RETURN_IF_ERROR(CheckRestore(order));
  return order;
}

Sender SenderOf(Backend& backend, Call& call, Bundle tensors) {
  const std::shared_ptr<SharedBundle> bundle = SharedBundle::Finished(std::move(tensors));
  return {backend, call, {bundle, SelectAll(bundle->layout())}, v1::ENCODING_UNSPECIFIED};
}

}  // namespace

Task<absl::Status> ServeGetState(Backend& backend, WriteCall<v1::GetOptimizerStateResponse>& call,
                                 const v1::GetOptimizerStateRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer,
                         ConfiguredTrainer(backend, request.model()));
  GW_CO_ASSIGN_OR_RETURN(
      Trainer::OptimizerState state,
      co_await call.Wait(trainer->GetState(wire::VersionIf(request.has_have(), request.have()))));
  *call.response().mutable_model() = wire::ToProto(state.model);
  call.response().set_pushed_since(state.pushed_since);
  Sender sender = SenderOf(backend, call, std::move(state.tensors));
  co_return co_await sender.SendTo(call);
}

Task<absl::Status> ServeGetWrites(Backend& backend, WriteCall<v1::GetWritesResponse>& call,
                                  const v1::GetWritesRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer,
                         ConfiguredTrainer(backend, request.model()));
  const Time deadline = DeadlineOf(request.wait());
  ChangeCounter changes(call);
  for (Signal* signal :
       {&trainer->seated(), &trainer->roster().changed(), &trainer->model().changed()})
    changes.Watch(*signal);
  std::optional<Bundle> writes;
  do {
    GW_CO_ASSIGN_OR_RETURN(writes, co_await call.Wait(trainer->GetWrites(
                                       request.worker(), wire::FromProto(request.base()))));
    if (!writes && !changes.TakeChange()) GW_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  } while (!writes && Clock::now() < deadline);
  Sender sender = SenderOf(backend, call, writes.value_or(Bundle{std::make_shared<Layout>()}));
  co_return co_await sender.SendTo(call);
}

Task<absl::Status> ServeSetState(Backend& backend, ReadCall<v1::SetOptimizerStateRequest>& call,
                                 v1::SetOptimizerStateResponse& response) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::SetOptimizerStateHeader header = call.request().header();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer,
                         ConfiguredTrainer(backend, header.model()));
  GW_CO_ASSIGN_OR_RETURN(RestoreOrder order, RestoreOrderOf(header));
  const std::shared_ptr<void> refreshing = order.refreshes > 0 ? trainer->BeginRefresh() : nullptr;
  Upload upload(backend, call, kStateTensorsPerTensor * backend.max_tensors);
  GW_CO_ASSIGN_OR_RETURN(Upload::Whole sent,
                         co_await upload.ReadWhole(backend.memory.general(), Claimant::kUpload,
                                                   "the optimizer's state", backend.memory.pool()));
  if (!sent.bundle.tensors.empty()) GW_CO_RETURN_IF_ERROR(call.RequireWrite("set weights"));
  // A worker does not step during its refresh, so that is saved only after it has been answered.
  const bool saves_later = order.refreshes > 0;
  CheckpointStore::Writer write;
  if (!saves_later) {
    GW_CO_ASSIGN_OR_RETURN(write, co_await OpenWriter(backend, call, header.model()));
  }
  GW_CO_ASSIGN_OR_RETURN(
      const RestoreResult result,
      co_await call.Wait(trainer->SetState(std::move(order), std::move(sent.bundle),
                                           std::move(sent.reservation), std::move(write))));
  if (saves_later && backend.checkpoints != nullptr) backend.checkpoints->Save(header.model());
  response.set_accepted(result.accepted);
  response.set_others_training(result.others_training);
  *response.mutable_model() = wire::ToProto(result.model);
  co_return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend, std::string_view name,
                                                           std::string_view id) {
  GW_ASSIGN_OR_RETURN(const ModelStore::Found found, backend.models.Find(name));
  if (!id.empty() && id != found.snapshot->info.id) return wire::ModelReplaced(name);
  std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(found.model);
  if (trainer->configured()) return trainer;
  return Error(Reason::kNotConfigured, "model ", Quoted(name),
               " has no optimizer: start a worker that trains it, or call Reduce.Configure first");
}

}  // namespace gradwire::server
