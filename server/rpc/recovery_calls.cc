#include "server/rpc/recovery_calls.h"

#include "common/wire/messages.h"
#include "server/rpc/checkpoint_calls.h"
#include "server/rpc/refresh_calls.h"

namespace gradwire::server {
namespace {

// Workers that step for themselves get this long to send the state that a rollback gives up.
constexpr Seconds kPatienceBeforeRollback{10};

absl::Status CheckHasCheckpoints(const Backend& backend, const std::string& model) {
  GW_RETURN_IF_ERROR(backend.models.FindModel(model).status());
  if (backend.checkpoints != nullptr) return absl::OkStatus();
  return Error(Reason::kNoStateFolder,
               "this server has no state folder, so it has no checkpoints to roll back to: push "
               "weights that you have saved, and in future start it with --state-dir FOLDER");
}

}  // namespace

Task<absl::Status> ServeEvict(Backend& backend, UnaryCall& call, const v1::EvictRequest& request,
                              v1::EvictResponse& response) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  const std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  absl::StatusOr<bool> was_member = trainer->Evict(request.worker(), request.undo());
  if (ReasonOf(was_member.status()) == Reason::kInvalidRequest) {
    // A worker that never joined may so far be only in the open round, which needs the state mutex.
    GW_CO_ASSIGN_OR_RETURN(const ModelStatus status, co_await call.Wait(trainer->Describe()));
    was_member = trainer->Evict(request.worker(), request.undo(),
                                status.open_round.value_or(OpenRound()).arrived);
  }
  GW_CO_RETURN_IF_ERROR(was_member.status());
  response.set_was_member(*was_member);
  const auto settled = trainer->SettleEviction(request.worker());
  // This ends the worker's calls, and with them any upload that a round is waiting for.
  backend.calls.CheckAccess();
  GW_CO_RETURN_IF_ERROR((co_await call.Wait(settled)).status());
  co_return co_await AwaitSaved(backend, call, request.model());
}

Task<absl::Status> ServeListCheckpoints(Backend& backend, UnaryCall& call,
                                        const v1::ListCheckpointsRequest& request,
                                        v1::ListCheckpointsResponse& response) {
  GW_CO_RETURN_IF_ERROR(CheckHasCheckpoints(backend, request.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::vector<KeptCheckpoint> kept,
                         co_await call.Wait(backend.checkpoints->List(request.model())));
  for (const KeptCheckpoint& each : kept) *response.add_checkpoints() = wire::ToProto(each);
  co_return absl::OkStatus();
}

Task<absl::Status> ServeRollback(Backend& backend, UnaryCall& call,
                                 const v1::RollbackRequest& request,
                                 v1::RollbackResponse& response) {
  GW_CO_RETURN_IF_ERROR(CheckHasCheckpoints(backend, request.model()));
  RollbackOrder order{.model = request.model(),
                      .version = request.version(),
                      .metadata = {request.metadata().begin(), request.metadata().end()},
                      .verify_only = request.verify_only()};
  GW_CO_ASSIGN_OR_RETURN(order.request, RequestIdOf("", request.request_id(), request.attempt()));
  if (!order.verify_only) {
    const absl::Status copied =
        co_await AwaitCurrentCopy(backend, call, request.model(), kPatienceBeforeRollback);
    if (ReasonOf(copied) != Reason::kRoundTimedOut) GW_CO_RETURN_IF_ERROR(copied);
  }
  GW_CO_ASSIGN_OR_RETURN(const ModelInfo model,
                         co_await call.Wait(backend.checkpoints->Rollback(std::move(order))));
  *response.mutable_model() = wire::ToProto(model);
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
