// The Data gRPC service, which manages tables (queues and replays). The handlers that move tensors
// are in queue_calls.cc and replay_calls.cc.

#include "common/base/limits.h"
#include "common/wire/table_messages.h"
#include "gradwire/v1/data.grpc.pb.h"
#include "server/rpc/data_calls.h"
#include "server/rpc/services.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

// A waiting call also polls, because its table's signal is not raised when another table or a
// transfer frees memory.
constexpr Seconds kLookAgainAfter{0.05};

Task<absl::Status> ServeCreateTable(Backend& backend, UnaryCall& call,
                                    const v1::CreateTableRequest& request,
                                    v1::CreateTableResponse& response) {
  if (request.settings().kind_case() == v1::TableSettings::KIND_NOT_SET) {
    co_return Error(Reason::kInvalidRequest, "the table's settings need a kind: queue or replay");
  }
  if (!backend.tables.Find(request.table()).ok())
    GW_CO_RETURN_IF_ERROR(call.RequireWrite("create the table, which does not exist yet"));
  TableSettings settings = wire::FromProto(request.settings());
  // An unset alpha means 1, except that an existing uniform replay stays uniform.
  if (request.settings().has_replay() && !wire::HasAlpha(request.settings().replay())) {
    const auto found = backend.tables.FindReplay(request.table());
    const decltype(settings.kind) uniform = ReplaySettings{0};
    if (found.ok() && (*found)->settings().kind == uniform) settings.kind = uniform;
  }
  GW_CO_ASSIGN_OR_RETURN(const TableInfo info, backend.tables.Create(request.table(), settings));
  *response.mutable_table() = wire::ToProto(info);
  co_return co_await AwaitDurable(backend, call, info.settings.durable);
}

Task<absl::Status> ServeGetTable(Backend& backend, UnaryCall& call,
                                 const v1::GetTableRequest& request,
                                 v1::GetTableResponse& response) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, backend.tables.Find(request.table()));
  const auto look = [&] {
    GW_RETURN_IF_ERROR(table->status());
    return table->HasRoom(request.size_bytes(), request.group_size()) ? absl::OkStatus()
                                                                      : Error(Reason::kTableFull);
  };
  const absl::Status room =
      co_await KeepTrying(backend, call, *table, DeadlineOf(request.wait()), look);
  response.set_has_room(room.ok());
  *response.mutable_table() = wire::ToProto(table->info());
  co_return ReasonOf(room) == Reason::kTableFull ? absl::OkStatus() : room;
}

Task<absl::Status> ServeListTables(Backend& backend, UnaryCall& call,
                                   const v1::ListTablesRequest& request,
                                   v1::ListTablesResponse& response) {
  // A table's message is at most a few hundred bytes.
  const size_t most = kListBytesPerMessage / 256;
  const size_t page_size = request.page_size() > 0 ? request.page_size() : most;
  for (const std::shared_ptr<Table>& table : backend.tables.List(request.page_token())) {
    if (!call.MayRead(Claim::Kind::kTable, table->name())) continue;
    if (std::cmp_equal(response.tables_size(), std::min(page_size, most))) {
      response.set_next_page_token(response.tables().rbegin()->name());
      break;
    }
    *response.add_tables() = wire::ToProto(table->info());
  }
  co_return absl::OkStatus();
}

Task<absl::Status> ServeDeleteTable(Backend& backend, UnaryCall& call,
                                    const v1::DeleteTableRequest& request,
                                    v1::DeleteTableResponse& /*response*/) {
  GW_CO_ASSIGN_OR_RETURN(const bool done, backend.admin_requests.WasDone(request.attempt()));
  if (done) co_return absl::OkStatus();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, backend.tables.Find(request.table()));
  GW_CO_RETURN_IF_ERROR(backend.tables.Delete(request.table()));
  backend.admin_requests.NoteDone(request.attempt());
  co_return co_await AwaitDurable(backend, call, table->settings().durable);
}

Task<absl::Status> ServePut(Backend& backend, PutCall& call, v1::PutResponse& response) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::PutHeader header = std::move(*call.request().mutable_header());
  GW_CO_ASSIGN_OR_RETURN(const RequestId request,
                         RequestIdOf(header.worker(), header.request_id(), header.attempt()));
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, backend.tables.Find(header.table()));
  GW_CO_ASSIGN_OR_RETURN(std::optional<PutResult> result, table->Repeated(request));
  if (auto* queue = dynamic_cast<Queue*>(table.get()); !result && queue != nullptr) {
    GW_CO_ASSIGN_OR_RETURN(result, co_await PutItem(backend, call, *queue, header, request));
  } else if (!result) {
    GW_CO_ASSIGN_OR_RETURN(
        result, co_await PutRows(backend, call, dynamic_cast<Replay&>(*table), header, request));
  }
  response.set_first_id(result->first_id);
  *response.mutable_table() = wire::ToProto(result->table);
  co_return co_await AwaitDurable(backend, call, table->settings().durable);
}

Task<absl::Status> ServeUpdatePriorities(Backend& backend, UnaryCall& call,
                                         const v1::UpdatePrioritiesRequest& request,
                                         v1::UpdatePrioritiesResponse& response) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Replay> replay,
                         backend.tables.FindReplay(request.table()));
  GW_CO_ASSIGN_OR_RETURN(const uint64_t gone,
                         replay->UpdatePriorities(request.ids(), request.priorities()));
  response.set_gone(gone);
  co_return co_await AwaitDurable(backend, call, replay->settings().durable);
}

struct DataService final : ServiceOf<v1::Data> {
  using ServiceOf::ServiceOf;

  GW_UNARY_METHOD(CreateTable, kContribute, ServeCreateTable)
  GW_UNARY_METHOD(GetTable, kRead, ServeGetTable)
  GW_UNARY_METHOD(ListTables, kRead, ServeListTables)
  GW_UNARY_METHOD(DeleteTable, kContribute, ServeDeleteTable)
  GW_UPLOAD_METHOD(Put, kContribute, ServePut)
  GW_BIDI_METHOD(Drain, kContribute, ServeDrain)
  GW_DOWNLOAD_METHOD(Sample, kRead, ServeSample)
  GW_UNARY_METHOD(UpdatePriorities, kContribute, ServeUpdatePriorities)
};

}  // namespace

Task<absl::Status> AwaitDurable(Backend& backend, Call& call, bool durable) {
  if (!durable) co_return absl::OkStatus();
  co_return co_await call.Wait(backend.tables.Flush());
}

Task<absl::Status> KeepTrying(Backend& backend, Call& call, Table& table, Time deadline,
                              Call::Check attempt) {
  // Memory that transfers hold is freed soon, so wait for it even if the client asked not to wait.
  const Time memory_deadline =
      std::max(deadline, After(Clock::now(), backend.calls.idle_timeout()));
  for (Signal::Subscription changes;;) {
    const Time now = Clock::now();
    const absl::Status status = attempt();
    const std::optional<Reason> reason = ReasonOf(status);
    const Time end = reason == Reason::kMemoryFull ? memory_deadline : deadline;
    const bool may_pass = reason == Reason::kMemoryFull || reason == Reason::kTableFull ||
                          reason == Reason::kTooFewRows;
    if (!may_pass || now >= end) co_return status;
    if (changes) {
      GW_CO_RETURN_IF_ERROR(co_await call.Sleep(std::min(end, After(now, kLookAgainAfter))));
    } else {
      // Subscribe only after a failure. Most attempts succeed, and would wake their own call by
      // changing the table.
      changes = table.changed().Subscribe(call.waker());
    }
  }
}

std::unique_ptr<grpc::Service> NewDataService(Backend& backend) {
  return std::make_unique<DataService>(backend);
}

}  // namespace gradwire::server
