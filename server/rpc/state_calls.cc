#include "server/rpc/state_calls.h"

#include "common/base/text.h"
#include "common/wire/messages.h"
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
                     .metadata = {restore.metadata().begin(), restore.metadata().end()}};
  if (header.has_restore()) GW_RETURN_IF_ERROR(CheckRestore(order));
  return order;
}

Sender SenderOf(Backend& backend, Call& call, Bundle tensors) {
  const auto bundle = std::make_shared<SharedBundle>(std::move(tensors));
  bundle->Advance(bundle->end());
  return {backend, call, {bundle, SelectAll(bundle->layout())}, v1::ENCODING_UNSPECIFIED};
}

}  // namespace

Task<absl::Status> AwaitSaved(Backend& backend, Call& call, std::string model) {
  if (backend.checkpoints == nullptr) co_return absl::OkStatus();
  co_return (co_await call.Wait(backend.checkpoints->Save(model))).status();
}

Task<absl::StatusOr<CheckpointStore::Writer>> OpenWriter(Backend& backend, Call& call,
                                                         std::string model) {
  if (backend.checkpoints == nullptr || backend.lazy_pushes) co_return CheckpointStore::Writer();
  co_return co_await call.Wait(backend.checkpoints->OpenWriter(model));
}

Task<absl::Status> ServeCheckpoint(Backend& backend, UnaryCall& call,
                                   const v1::CheckpointRequest& request,
                                   v1::CheckpointResponse& response) {
  if (backend.checkpoints == nullptr) {
    co_return Error(
        Reason::kNoStateFolder,
        "a checkpoint needs a state folder: restart the server with --state-dir FOLDER");
  }
  GW_CO_RETURN_IF_ERROR(backend.models.FindModel(request.model()).status());
  GW_CO_ASSIGN_OR_RETURN(const SavedModel saved,
                         co_await call.Wait(backend.checkpoints->Save(request.model())));
  if (saved.path.empty()) co_return ModelNotFound(request.model());
  *response.mutable_model() = wire::ToProto(saved.model);
  response.set_path(saved.path);
  co_return absl::OkStatus();
}

Task<absl::Status> ServeGetState(Backend& backend, WriteCall<v1::GetOptimizerStateResponse>& call,
                                 const v1::GetOptimizerStateRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
  GW_CO_ASSIGN_OR_RETURN(
      Trainer::OptimizerState state,
      co_await call.Wait(trainer->GetState(wire::VersionIf(request.has_have(), request.have()))));
  *call.response().mutable_model() = wire::ToProto(state.model);
  Sender sender = SenderOf(backend, call, std::move(state.tensors));
  co_return co_await sender.SendTo(call);
}

Task<absl::Status> ServeGetWrites(Backend& backend, WriteCall<v1::GetWritesResponse>& call,
                                  const v1::GetWritesRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
  const Time deadline = After(Clock::now(), wire::FromProto(request.wait()));
  // Count the changes, because waiting for the model's state mutex in GetWrites may consume the
  // wake-up that announced one.
  const auto changes = std::make_shared<std::atomic<uint64_t>>();
  const Waker note_change = [changes, wake = call.waker()] {
    ++*changes;
    wake();
  };
  const std::array subscriptions = {trainer->seated().Subscribe(note_change),
                                    trainer->roster().changed().Subscribe(note_change),
                                    model->changed().Subscribe(note_change)};
  std::optional<Bundle> writes;
  do {
    const uint64_t seen = *changes;
    GW_CO_ASSIGN_OR_RETURN(writes, co_await call.Wait(trainer->GetWrites(
                                       request.worker(), wire::FromProto(request.base()))));
    if (!writes && seen == *changes) GW_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  } while (!writes && Clock::now() < deadline);
  Sender sender = SenderOf(backend, call, writes.value_or(Bundle{std::make_shared<Layout>()}));
  co_return co_await sender.SendTo(call);
}

Task<absl::Status> ServeSetState(Backend& backend, ReadCall<v1::SetOptimizerStateRequest>& call,
                                 v1::SetOptimizerStateResponse& response) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::SetOptimizerStateHeader header = call.request().header();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(header.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
  GW_CO_ASSIGN_OR_RETURN(RestoreOrder order, RestoreOrderOf(header));
  // A parameter has at most six tensors: its values, a step count, master weights and three others
  // of optimizer state.
  Upload upload(backend, call, 6 * backend.max_tensors);
  GW_CO_ASSIGN_OR_RETURN(Upload::Whole sent,
                         co_await upload.ReadWhole(backend.memory.general(), Claimant::kUpload,
                                                   "the optimizer's state", backend.memory.pool()));
  GW_CO_ASSIGN_OR_RETURN(CheckpointStore::Writer write,
                         co_await OpenWriter(backend, call, header.model()));
  GW_CO_ASSIGN_OR_RETURN(const RestoreResult result,
                         co_await call.Wait(trainer->SetState(
                             std::move(order), std::move(sent.bundle), std::move(sent.reservation),
                             backend.max_tensors, std::move(write))));
  response.set_accepted(result.accepted);
  response.set_others_training(result.others_training);
  *response.mutable_model() = wire::ToProto(result.model);
  co_return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend,
                                                           const std::shared_ptr<Model>& model) {
  std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  if (trainer->configured()) return trainer;
  return Error(Reason::kNotConfigured, "model ", Quoted(model->name()),
               " has no optimizer: start a worker that trains it, or call Reduce.Configure first");
}

}  // namespace gradwire::server
