// The Weights gRPC service, which pushes, pulls, watches, lists and deletes models.

#include <functional>

#include "absl/cleanup/cleanup.h"
#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "gradwire/v1/weights.grpc.pb.h"
#include "server/rpc/checkpoint_calls.h"
#include "server/rpc/reactors.h"
#include "server/rpc/refresh_calls.h"
#include "server/rpc/sender.h"
#include "server/rpc/services.h"
#include "server/rpc/upload.h"
#include "server/weights/pull.h"
#include "server/weights/pushed_deltas.h"

namespace gradwire::server {
namespace {

absl::StatusOr<PushOrder> OrderOf(const v1::PushHeader& header) {
  GW_ASSIGN_OR_RETURN(RequestId request,
                      RequestIdOf(header.worker(), header.request_id(), header.attempt()));
  return PushOrder{.model = header.model(),
                   .expected = wire::VersionIf(header.has_expected(), header.expected()),
                   .metadata = {header.metadata().begin(), header.metadata().end()},
                   .partial = header.partial(),
                   .keep_versions = header.keep_versions(),
                   .request = std::move(request)};
}

Task<absl::Status> SaveAhead(Reducers& reducers, const CheckpointStore::Writer& write,
                             const Model::Pending& pending) {
  const std::shared_ptr<Trainer> trainer = reducers.TrainerOf(pending.model);
  co_return co_await trainer->SaveAhead(pending, write);
}

Task<absl::StatusOr<PushResult>> Publish(Backend& backend, ReadCall<v1::PushRequest>& call,
                                         PushOrder order) {
  ++backend.open_pushes;
  const absl::Cleanup count_out = [&] { --backend.open_pushes; };
  Upload upload(backend, call, backend.max_tensors);
  upload.Allow(SparseForm::kDelta);
  GW_CO_ASSIGN_OR_RETURN(
      Upload::Whole pushed,
      co_await upload.ReadWhole(backend.memory.general(), Claimant::kWriter,
                                "a push to " + Quoted(order.model),
                                backend.memory.PoolForModel(order.model), BytesToExpand));
  GW_CO_ASSIGN_OR_RETURN(CheckpointStore::Writer write,
                         co_await OpenWriter(backend, call, order.model));
  // A partial push takes its other tensors from the server's copy, so it would undo any step that
  // the workers took after sending that.
  std::shared_ptr<void> pause;
  if (const auto model = backend.models.FindModel(order.model); model.ok() && order.partial)
    pause = backend.reducers.TrainerOf(*model)->PauseWorkers();
  // A partial push, a compare-and-swap and the kept optimizer state all need the run's newest step.
  GW_CO_RETURN_IF_ERROR(co_await AwaitCurrentCopy(backend, call, order.model));
  Model::Saver save;
  if (write) save = std::bind_front(SaveAhead, std::ref(backend.reducers), std::move(write));
  co_return co_await call.Wait(backend.models.Push(std::move(order), std::move(pushed.bundle),
                                                   std::move(pushed.reservation), std::move(save)));
}

Task<absl::Status> ServePush(Backend& backend, ReadCall<v1::PushRequest>& call,
                             v1::PushResponse& response) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  GW_CO_ASSIGN_OR_RETURN(PushOrder order, OrderOf(call.request().header()));
  GW_CO_ASSIGN_OR_RETURN(std::optional<PushResult> result, backend.models.PrecheckPush(order));
  if (!result) {
    GW_CO_RETURN_IF_ERROR(call.RequireWrite("create the model, which does not exist yet"));
    GW_CO_ASSIGN_OR_RETURN(result, co_await Publish(backend, call, std::move(order)));
  }
  response.set_accepted(result->accepted);
  *response.mutable_model() = wire::ToProto(result->model);
  co_return absl::OkStatus();
}

// Lists a subscriber among its model's readers for as long as its pull lasts.
class SubscriberFetch {
 public:
  SubscriberFetch(std::shared_ptr<Model> model, const v1::PullRequest& request)
      : model_(std::move(model)), worker_(request.worker()), holds_(request.holds()) {
    model_->readers().BeginFetch({worker_, holds_, Moment::Now().wall});
  }
  SubscriberFetch(const SubscriberFetch&) = delete;
  ~SubscriberFetch() { model_->readers().EndFetch(worker_, holds_, Moment::Now().wall); }

  const std::shared_ptr<Model>& model() const { return model_; }

 private:
  const std::shared_ptr<Model> model_;
  const std::string worker_;
  const uint64_t holds_;
};

// Waits, for as long as the request allows, until the model exists and has tensors to send.
Task<absl::StatusOr<Pulled>> AwaitPulled(ModelStore& models, Call& call,
                                         const v1::PullRequest& request,
                                         std::optional<SubscriberFetch>& fetch) {
  const bool takes_deltas = request.has_base() && request.encoding() == v1::ENCODING_UNSPECIFIED;
  const PullOrder order{wire::VersionIf(request.has_version(), request.version()),
                        wire::VersionIf(request.has_have(), request.have()),
                        wire::ToVector(request.names()),
                        wire::VersionIf(takes_deltas, request.base())};
  const bool is_subscriber = request.holds() > 0 && !request.worker().empty();
  const Time deadline = DeadlineOf(request.wait());
  const Signal::Subscription creations = models.created().Subscribe(call.waker());
  Signal::Subscription changes;
  while (true) {
    const bool waited_enough = Clock::now() >= deadline;
    absl::StatusOr<ModelStore::Found> found = models.Find(request.model());
    if (found.ok()) {
      changes = found->model->changed().Subscribe(call.waker());
      if (found->snapshot != found->model->current()) continue;
      if (order.base) found->model->ExpectDeltaReader(request.worker(), order.base->number);
      if (is_subscriber && (!fetch || fetch->model() != found->model))
        fetch.emplace(found->model, request);
      absl::StatusOr<Pulled> pulled = Pull(*found, order);
      if (!pulled.ok() || pulled->tensors || order.version || waited_enough) co_return pulled;
      found->snapshot.reset();
    } else if (!absl::IsNotFound(found.status()) || waited_enough) {
      co_return found.status();
    }
    GW_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  }
}

void NoteReader(ModelStore& models, const std::string& worker, const ModelInfo& pulled) {
  if (worker.empty()) return;
  const absl::StatusOr<ModelStore::Found> found = models.Find(pulled.name);
  if (found.ok() && found->snapshot->info.id == pulled.id)
    found->model->readers().Note({worker, pulled.version.number, Moment::Now().wall});
}

Task<absl::Status> SendTensors(Backend& backend, WriteCall<v1::PullResponse>& call,
                               const v1::PullRequest& request, SnapshotPtr snapshot,
                               BundleView view, std::shared_ptr<DeltaLog> log,
                               std::function<void()> on_last) {
  if (log) {
    const auto reply = std::exchange(log, nullptr)->Since(request.base().number(), snapshot);
    GW_CO_ASSIGN_OR_RETURN(std::shared_ptr<SharedBundle> deltas, co_await call.Wait(reply));
    if (deltas) view.bundle = std::move(deltas);
  }
  // A slow reader is cut off with its version, even if it is being sent deltas.
  view.source = snapshot->bundle;
  Sender sender(backend, call, std::move(view), request.encoding());
  co_return co_await sender.SendTo(call, std::move(on_last));
}

Task<absl::Status> ServePull(Backend& backend, WriteCall<v1::PullResponse>& call,
                             const v1::PullRequest& request) {
  if (!request.worker().empty()) GW_CO_RETURN_IF_ERROR(CheckName("worker", request.worker()));
  std::optional<SubscriberFetch> fetch;
  GW_CO_ASSIGN_OR_RETURN(Pulled pulled, co_await AwaitPulled(backend.models, call, request, fetch));
  *call.response().mutable_model() = wire::ToProto(pulled.model);
  // A client returns at the last message, and may ask for the list of readers at once.
  const std::function<void()> note_reader = [&] {
    if (!fetch) NoteReader(backend.models, request.worker(), pulled.model);
  };
  if (pulled.tensors) {
    co_return co_await SendTensors(backend, call, request, std::move(pulled.snapshot),
                                   *std::move(pulled.tensors), std::move(pulled.deltas),
                                   note_reader);
  }
  note_reader();
  co_return co_await call.Write();
}

Task<absl::Status> ServeWatch(Backend& backend, WriteCall<v1::WatchResponse>& call,
                              const v1::WatchRequest& request) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Model> model,
                         backend.models.FindModel(request.model()));
  const Signal::Subscription changes = model->changed().Subscribe(call.waker());
  for (uint64_t announced = 0;;) {
    SnapshotPtr newest = model->current();
    if (!newest) co_return ModelNotFound(request.model());
    const bool is_news = newest->info.version.number != announced;
    announced = newest->info.version.number;
    if (is_news) *call.response().mutable_model() = wire::ToProto(newest->info);
    // A watcher must not keep a version in memory.
    newest.reset();
    GW_CO_RETURN_IF_ERROR(co_await (is_news ? call.Write(IoTimeout::kUnlimited) : call.Sleep()));
  }
}

Task<absl::Status> ServeListModels(Backend& backend, UnaryCall& call,
                                   const v1::ListModelsRequest& request,
                                   v1::ListModelsResponse& response) {
  const size_t page_size = request.page_size() > 0 ? request.page_size() : SIZE_MAX;
  size_t bytes = 0;
  for (const ModelStore::Found& found : backend.models.List(request.page_token())) {
    if (!call.MayRead(Claim::Kind::kModel, found.model->name())) continue;
    if (std::cmp_equal(response.models_size(), page_size) || bytes > kListBytesPerMessage) {
      response.set_next_page_token(response.models().rbegin()->name());
      break;
    }
    bytes += (*response.add_models() = wire::ToProto(found.snapshot->info)).ByteSizeLong();
  }
  co_return absl::OkStatus();
}

Task<absl::Status> ServeDeleteModel(Backend& backend, UnaryCall& call,
                                    const v1::DeleteModelRequest& request,
                                    v1::DeleteModelResponse& /*response*/) {
  GW_CO_ASSIGN_OR_RETURN(const bool done, backend.admin_requests.WasDone(request.attempt()));
  if (done) co_return co_await AwaitSaved(backend, call, request.model());
  ModelStore::DeleteVeto is_in_use;
  if (request.has_created()) {
    is_in_use = [&reducers = backend.reducers, created = wire::FromProto(request.created()),
                 worker = request.worker()](const std::shared_ptr<Model>& model) {
      const std::shared_ptr<Trainer> trainer = reducers.TrainerOf(model);
      const std::shared_ptr<const Members> members = trainer->roster().members();
      return !model->current()->Is(created) ||
             (trainer->configured() && members->size() > members->count(worker));
    };
  }
  // Record the request before waiting, because the model is deleted even if this call is lost.
  backend.admin_requests.NoteDone(request.attempt());
  GW_CO_RETURN_IF_ERROR(co_await call.Wait(backend.models.Delete(request.model(), is_in_use)));
  co_return co_await AwaitSaved(backend, call, request.model());
}

struct WeightsService final : ServiceOf<v1::Weights> {
  using ServiceOf::ServiceOf;

  GW_UPLOAD_METHOD(Push, kContribute, ServePush)
  GW_DOWNLOAD_METHOD(Pull, kRead, ServePull)
  GW_DOWNLOAD_METHOD(Watch, kRead, ServeWatch)
  GW_UNARY_METHOD(ListModels, kRead, ServeListModels)
  GW_UNARY_METHOD(DeleteModel, kContribute, ServeDeleteModel)
};

}  // namespace

std::unique_ptr<grpc::Service> NewWeightsService(Backend& backend) {
  return std::make_unique<WeightsService>(backend);
}

}  // namespace gradwire::server
