#include "server/rpc/state_calls.h"

#include "common/base/names.h"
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
                     .metadata = {restore.metadata().begin(), restore.metadata().end()},
                     .refreshes = restore.refreshes()};
  if (header.has_restore()) GW_RETURN_IF_ERROR(CheckRestore(order));
  return order;
}

Sender SenderOf(Backend& backend, Call& call, Bundle tensors) {
  const std::shared_ptr<SharedBundle> bundle = SharedBundle::Finished(std::move(tensors));
  return {backend, call, {bundle, SelectAll(bundle->layout())}, v1::ENCODING_UNSPECIFIED};
}

// Counts the changes that it is told of, because waiting for a model's state mutex may consume the
// wake-up that announced one.
class ChangeCounter {
 public:
  explicit ChangeCounter(Call& call)
      : waker_([changes = changes_, wake = call.waker()] {
          ++*changes;
          wake();
        }) {}

  void Watch(Signal& signal) { subscriptions_.push_back(signal.Subscribe(waker_)); }
  // Returns whether anything has changed since the last call.
  bool TakeChange() { return changes_->exchange(0) > 0; }

 private:
  const std::shared_ptr<std::atomic<uint64_t>> changes_ = std::make_shared<std::atomic<uint64_t>>();
  const Waker waker_;
  std::vector<Signal::Subscription> subscriptions_;
};

// Waits up to `patience` for the server's copy of a model to be as new as its workers'.
Task<absl::StatusOr<Trainer::Refreshed>> AwaitCopy(Backend& backend, Call& call, std::string name,
                                                   Trainer::RefreshOrder order, Seconds patience) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model, backend.models.FindModel(name));
  const std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  const Time deadline = After(Clock::now(), patience);
  ChangeCounter changes(call);
  changes.Watch(trainer->roster().changed());
  changes.Watch(model->changed());
  while (true) {
    GW_CO_ASSIGN_OR_RETURN(const Trainer::Refreshed copy,
                           co_await call.Wait(trainer->Refresh(order)));
    if (copy.model.version.number >= copy.wanted || Clock::now() >= deadline) co_return copy;
    order.wanted = copy.wanted;
    if (!changes.TakeChange())
      GW_CO_RETURN_IF_ERROR(
          co_await call.Sleep(std::min(deadline, After(Clock::now(), Seconds(1)))));
  }
}

}  // namespace

Task<absl::Status> ServeRefresh(Backend& backend, UnaryCall& call,
                                const v1::RefreshRequest& request, v1::RefreshResponse& response) {
  GW_CO_RETURN_IF_ERROR(CheckName("worker", request.worker()));
  GW_CO_RETURN_IF_ERROR(CheckNumber("holds", request.holds()));
  const Trainer::RefreshOrder order{request.worker(), request.holds(), request.wanted()};
  GW_CO_ASSIGN_OR_RETURN(
      const Trainer::Refreshed copy,
      co_await AwaitCopy(backend, call, request.model(), order, wire::FromProto(request.wait())));
  *response.mutable_model() = wire::ToProto(copy.model);
  response.set_wanted(copy.wanted);
  co_return absl::OkStatus();
}

Task<absl::Status> AwaitCurrentCopy(Backend& backend, Call& call, std::string name,
                                    Seconds patience) {
  const std::shared_ptr<Model> model = backend.models.FindModel(name).value_or(nullptr);
  if (!model || !backend.reducers.TrainerOf(model)->steps_on_workers()) co_return absl::OkStatus();
  GW_CO_ASSIGN_OR_RETURN(const Trainer::Refreshed copy,
                         co_await AwaitCopy(backend, call, name, {}, patience));
  if (copy.model.version.number >= copy.wanted) co_return absl::OkStatus();
  co_return Error(Reason::kRoundTimedOut, "no worker sent its copy of model ", Quoted(name),
                  " within ", patience.count(), " s: see the workers' logs");
}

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

Task<absl::Status> ServeGetState(Backend& backend, WriteCall<v1::GetOptimizerStateResponse>& call,
                                 const v1::GetOptimizerStateRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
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
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
  const Time deadline = After(Clock::now(), wire::FromProto(request.wait()));
  ChangeCounter changes(call);
  for (Signal* signal : {&trainer->seated(), &trainer->roster().changed(), &model->changed()})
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
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(header.model()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer, ConfiguredTrainer(backend, model));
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

absl::StatusOr<std::shared_ptr<Trainer>> ConfiguredTrainer(Backend& backend,
                                                           const std::shared_ptr<Model>& model) {
  std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  if (trainer->configured()) return trainer;
  return Error(Reason::kNotConfigured, "model ", Quoted(model->name()),
               " has no optimizer: start a worker that trains it, or call Reduce.Configure first");
}

}  // namespace gradwire::server
