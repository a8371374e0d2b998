#include "server/rpc/state_calls.h"

#include "common/base/text.h"
#include "common/wire/messages.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {

Task<absl::Status> AwaitSaved(Backend& backend, Call& call, std::string model) {
  if (backend.keeper == nullptr) co_return absl::OkStatus();
  co_return (co_await call.Wait(backend.keeper->Save(model))).status();
}

Task<absl::Status> ServeCheckpoint(Backend& backend, UnaryCall& call,
                                   const v1::CheckpointRequest& request,
                                   v1::CheckpointResponse& response) {
  if (backend.keeper == nullptr) {
    co_return Error(
        Reason::kNoStateFolder,
        "a checkpoint needs a state folder: restart the server with --state-dir FOLDER");
  }
  GW_CO_RETURN_IF_ERROR(backend.models.FindModel(request.model()).status());
  GW_CO_ASSIGN_OR_RETURN(const SavedModel saved,
                         co_await call.Wait(backend.keeper->Save(request.model())));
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
  GW_CO_ASSIGN_OR_RETURN(Trainer::OptimizerState state, co_await call.Wait(trainer->GetState()));
  *call.response().mutable_model() = wire::ToProto(state.model);
  const auto bundle = std::make_shared<SharedBundle>(std::move(state.tensors));
  bundle->Advance(bundle->end());
  Sender sender(call, {bundle, SelectAll(bundle->layout())}, v1::ENCODING_UNSPECIFIED,
                backend.memory);
  co_return co_await sender.SendTo(call);
}

Task<absl::Status> ServeSetState(Backend& backend, ReadCall<v1::SetOptimizerStateRequest>& call,
                                 v1::SetOptimizerStateResponse& response) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::SetOptimizerStateHeader header = call.request().header();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(header.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
  // A parameter has at most a step count, master weights and three more.
  Upload upload(call, 5 * backend.max_tensors);
  GW_CO_ASSIGN_OR_RETURN(Upload::Whole state,
                         co_await upload.ReadWhole(backend.memory.general(), Claimant::kUpload,
                                                   "the optimizer's state"));
  GW_CO_ASSIGN_OR_RETURN(
      const PushResult result,
      co_await call.Wait(trainer->SetState(
          std::move(state.bundle), wire::VersionIf(header.has_expected(), header.expected()))));
  response.set_accepted(result.accepted);
  *response.mutable_model() = wire::ToProto(result.model);
  if (!result.accepted || backend.lazy_pushes) co_return absl::OkStatus();
  co_return co_await AwaitSaved(backend, call, header.model());
}

absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend,
                                                           const std::shared_ptr<Model>& model) {
  std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  if (trainer->configured()) return trainer;
  return Error(Reason::kNotConfigured, "model ", Quoted(model->name()),
               " has no optimizer: start a worker that trains it, or call Reduce.Configure first");
}

}  // namespace gradwire::server
