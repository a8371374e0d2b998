// The Admin gRPC service, which reports the server's status and its workers' activity. Its
// other handlers are in checkpoint_calls.cc and recovery_calls.cc (evictions and rollbacks).

#include "common/base/names.h"
#include "common/wire/activity_messages.h"
#include "common/wire/messages.h"
#include "common/wire/table_messages.h"
#include "gradwire/v1/admin.grpc.pb.h"
#include "server/rpc/checkpoint_calls.h"
#include "server/rpc/reactors.h"
#include "server/rpc/recovery_calls.h"
#include "server/rpc/services.h"

namespace gradwire::server {
namespace {

std::vector<std::shared_ptr<Trainer>> AllTrainers(Backend& backend) {
  std::vector<std::shared_ptr<Trainer>> trainers;
  for (const ModelStore::Found& found : backend.models.List()) {
    trainers.push_back(backend.reducers.TrainerOf(found.model));
  }
  return trainers;
}

Task<absl::Status> ServeStatus(Backend& backend, WriteCall<v1::GetStatusResponse>& call,
                               const v1::GetStatusRequest& /*request*/) {
  *call.response().mutable_server() = wire::ToProto(backend.describe());
  GW_CO_RETURN_IF_ERROR(co_await call.Write());
  const std::vector<std::shared_ptr<Trainer>> trainers = AllTrainers(backend);
  for (const std::shared_ptr<Trainer>& trainer : trainers) {
    if (!call.MayRead(Claim::Kind::kModel, trainer->model().name())) continue;
    absl::StatusOr<ModelStatus> model = co_await call.Wait(trainer->Describe());
    if (absl::IsNotFound(model.status())) continue;
    GW_CO_RETURN_IF_ERROR(model.status());
    if (backend.checkpoints != nullptr) backend.checkpoints->Describe(*model);
    *call.response().mutable_model() = wire::ToProto(*model);
    GW_CO_RETURN_IF_ERROR(co_await call.Write());
  }
  const std::vector<std::shared_ptr<Group>> groups = backend.reducers.groups();
  for (const std::shared_ptr<Group>& group : groups) {
    GW_CO_ASSIGN_OR_RETURN(const GroupStatus status, co_await call.Wait(group->Describe()));
    if (!call.MayRead(Claim::Kind::kGroup, status.name)) continue;
    *call.response().mutable_group() = wire::ToProto(status);
    GW_CO_RETURN_IF_ERROR(co_await call.Write());
  }
  const std::vector<std::shared_ptr<Table>> tables = backend.tables.List();
  for (const std::shared_ptr<Table>& table : tables) {
    if (!call.MayRead(Claim::Kind::kTable, table->name())) continue;
    *call.response().mutable_table() = wire::ToProto(table->info());
    GW_CO_RETURN_IF_ERROR(co_await call.Write());
  }
  co_return absl::OkStatus();
}

absl::StatusOr<Activity> ActivityOf(Backend& backend, const v1::GetActivityRequest& request) {
  Activity activity{.time = Moment::Now().wall};
  if (request.has_model()) {
    GW_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                        backend.models.FindModel(request.model()));
    activity.events =
        backend.reducers.TrainerOf(model)->roster().events().After(request.after_event());
    activity.readers = model->readers().List(activity.time);
    return activity;
  }
  if (!request.has_group()) return Error(Reason::kInvalidRequest, "name a model or a group");
  GW_RETURN_IF_ERROR(CheckShardableName("group", request.group()));
  if (const std::shared_ptr<Group> group = backend.reducers.PeekGroup(request.group())) {
    activity.events = group->roster().events().After(request.after_event());
    for (const RecordPtr& record : group->history().After(request.after_round()))
      activity.rounds.push_back(*record);
  }
  return activity;
}

Task<absl::Status> ServeActivity(Backend& backend, UnaryCall& /*call*/,
                                 const v1::GetActivityRequest& request,
                                 v1::GetActivityResponse& response) {
  GW_CO_ASSIGN_OR_RETURN(const Activity activity, ActivityOf(backend, request));
  *response.mutable_activity() = wire::ToProto(activity);
  co_return absl::OkStatus();
}

Task<absl::Status> ServeIdentity(Backend& backend, UnaryCall& call,
                                 const v1::GetIdentityRequest& /*request*/,
                                 v1::GetIdentityResponse& response) {
  if (backend.tokens != nullptr)
    response.set_worker(backend.tokens->WorkerOf(call.header("authorization")));
  co_return absl::OkStatus();
}

struct AdminService final : ServiceOf<v1::Admin> {
  using ServiceOf::ServiceOf;

  GW_DOWNLOAD_METHOD(GetStatus, kRead, ServeStatus)
  GW_UNARY_METHOD(GetActivity, kRead, ServeActivity)
  GW_UNARY_METHOD(Checkpoint, kContribute, ServeCheckpoint)
  GW_UNARY_METHOD(ListCheckpoints, kRead, ServeListCheckpoints)
  GW_UNARY_METHOD(Rollback, kContribute, ServeRollback)
  GW_UNARY_METHOD(Evict, kContribute, ServeEvict)
  GW_UNARY_METHOD(GetIdentity, kRead, ServeIdentity)
};

}  // namespace

std::unique_ptr<grpc::Service> NewAdminService(Backend& backend) {
  return std::make_unique<AdminService>(backend);
}

}  // namespace gradwire::server
