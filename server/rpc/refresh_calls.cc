#include "server/rpc/refresh_calls.h"

#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "server/rpc/change_counter.h"

namespace gradwire::server {
namespace {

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

}  // namespace gradwire::server
