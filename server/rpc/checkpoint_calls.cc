#include "server/rpc/checkpoint_calls.h"

#include "common/wire/messages.h"
#include "server/rpc/refresh_calls.h"

namespace gradwire::server {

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
  GW_CO_RETURN_IF_ERROR(co_await AwaitCurrentCopy(backend, call, request.model()));
  GW_CO_ASSIGN_OR_RETURN(const SavedModel saved,
                         co_await call.Wait(backend.checkpoints->Save(request.model())));
  if (saved.path.empty()) co_return ModelNotFound(request.model());
  *response.mutable_model() = wire::ToProto(saved.model);
  response.set_path(saved.path);
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
