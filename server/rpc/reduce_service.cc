// The Reduce gRPC service: training settings and round history. Its other handlers are in
// exchanges.cc (Step and AllReduce), join_call.cc, refresh_calls.cc and state_calls.cc.

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"
#include "gradwire/error.h"
#include "gradwire/v1/reduce.grpc.pb.h"
#include "server/rpc/checkpoint_calls.h"
#include "server/rpc/exchanges.h"
#include "server/rpc/join_call.h"
#include "server/rpc/refresh_calls.h"
#include "server/rpc/services.h"
#include "server/rpc/state_calls.h"

namespace gradwire::server {
namespace {

// Workers that start together each push the model, and only one push is kept. The others must not
// make the first worker's optimizer fail for lack of memory.
Task<absl::StatusOr<ConfigureResult>> ConfigureAfterPushes(Backend& backend, Call& call,
                                                           Trainer& trainer,
                                                           const Training& training, bool replace) {
  constexpr std::chrono::seconds kPatience{60};
  constexpr std::chrono::milliseconds kPause{50};
  for (const Time deadline = Clock::now() + kPatience;;) {
    const bool had_pushes = backend.open_pushes > 0;
    absl::StatusOr<ConfigureResult> result =
        co_await call.Wait(trainer.Configure(training, replace));
    const bool may_fit_later =
        ReasonOf(result.status()) == Reason::kMemoryFull && (had_pushes || backend.open_pushes > 0);
    if (!may_fit_later || Clock::now() >= deadline) co_return result;
    GW_CO_RETURN_IF_ERROR(co_await call.Sleep(Clock::now() + kPause));
  }
}

Task<absl::Status> ServeConfigure(Backend& backend, UnaryCall& call,
                                  const v1::ConfigureRequest& request,
                                  v1::ConfigureResponse& response) {
  if (request.ByteSizeLong() > kMaxConfigureBytes) {
    co_return Error(Reason::kLimitExceeded, "the settings take more than ",
                    FormatBytes(kMaxConfigureBytes),
                    ": set all_remaining on the largest group instead of listing its names");
  }
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  GW_CO_ASSIGN_OR_RETURN(Training training, wire::FromProto(request.training()));
  const std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  if (!trainer->configured())
    GW_CO_RETURN_IF_ERROR(call.RequireWrite("give the model its optimizer, which it lacks so far"));
  GW_CO_ASSIGN_OR_RETURN(const bool done, backend.admin_requests.WasDone(request.attempt()));
  const bool replace = request.replace() && !done;
  // Record the request before waiting, because the change is made even if this call is lost.
  if (replace) backend.admin_requests.NoteDone(request.attempt());
  const bool changes_settings = replace || !trainer->configured();
  GW_CO_ASSIGN_OR_RETURN(const ConfigureResult result,
                         co_await ConfigureAfterPushes(backend, call, *trainer, training, replace));
  *response.mutable_model() = wire::ToProto(result.model);
  *response.mutable_training() = wire::ToProto(result.training);
  // Save the settings, so that workers find them after a crash. A failure is ignored, because a
  // full disk should not prevent training.
  if (changes_settings) (co_await AwaitSaved(backend, call, request.model())).IgnoreError();
  co_return absl::OkStatus();
}

Task<absl::Status> ServeCatchUp(Backend& backend, UnaryCall& call,
                                const v1::CatchUpRequest& request, v1::CatchUpResponse& response) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  if (!NamesShard(model->name())) {
    co_return Error(Reason::kInvalidRequest, "model ", Quoted(model->name()),
                    " is not sharded, so it has no other shards to catch up with");
  }
  GW_CO_RETURN_IF_ERROR(CheckNumber("number", request.number()));
  GW_CO_RETURN_IF_ERROR(CheckNumber("steps", request.steps()));
  GW_CO_ASSIGN_OR_RETURN(const ModelInfo info,
                         co_await call.Wait(backend.reducers.TrainerOf(model)->CatchUp(
                             request.number(), request.steps())));
  *response.mutable_model() = wire::ToProto(info);
  co_return absl::OkStatus();
}

Task<absl::Status> ServeHistory(Backend& backend, WriteCall<v1::HistoryResponse>& call,
                                const v1::HistoryRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  const std::shared_ptr<Trainer> trainer = backend.reducers.TrainerOf(model);
  History& history = trainer->history();
  const Signal::Subscription rounds = history.added().Subscribe(call.waker());
  const Signal::Subscription deletion = model->changed().Subscribe(call.waker());
  // Fix the end in advance, or a slow reader of a fast-moving model would never finish.
  const uint64_t end = request.follow() ? UINT64_MAX : history.last_number();
  for (uint64_t sent = request.after_round(); sent < end;) {
    for (const RecordPtr& record : history.After(sent)) {
      *call.response().add_rounds() = wire::ToProto(*record);
      sent = record->number;
    }
    const bool has_rounds = call.response().rounds_size() > 0;
    if (!has_rounds && !model->current()) co_return ModelNotFound(request.model());
    GW_CO_RETURN_IF_ERROR(co_await (has_rounds ? call.Write(IoTimeout::kUnlimited) : call.Sleep()));
  }
  co_return absl::OkStatus();
}

struct ReduceService final : ServiceOf<v1::Reduce> {
  using ServiceOf::ServiceOf;

  GW_UNARY_METHOD(Configure, kContribute, ServeConfigure)
  GW_BIDI_METHOD(Step, kContribute, ServeStep)
  GW_BIDI_METHOD(AllReduce, kContribute, ServeAllReduce)
  GW_DOWNLOAD_METHOD(Join, kContribute, ServeJoin)
  GW_DOWNLOAD_METHOD(History, kRead, ServeHistory)
  GW_DOWNLOAD_METHOD(GetOptimizerState, kRead, ServeGetState)
  GW_UPLOAD_METHOD(SetOptimizerState, kContribute, ServeSetState)
  GW_DOWNLOAD_METHOD(GetWrites, kRead, ServeGetWrites)
  GW_UNARY_METHOD(CatchUp, kContribute, ServeCatchUp)
  GW_UNARY_METHOD(Refresh, kContribute, ServeRefresh)
};

}  // namespace

std::unique_ptr<grpc::Service> NewReduceService(Backend& backend) {
  return std::make_unique<ReduceService>(backend);
}

}  // namespace gradwire::server
