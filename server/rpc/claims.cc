#include "server/rpc/claims.h"

namespace gradwire::server {
namespace {

using Kind = Claim::Kind;

Claim ToRead(Kind kind, const std::string& name, const std::string& worker = "") {
  Claim claim{.kind = kind, .name = name};
  if (!worker.empty()) claim.worker = worker;
  return claim;
}

// An empty worker name is claimed like any other, because a request id without a worker could stand
// for any worker's.
Claim ToContribute(Kind kind, const std::string& name, std::optional<std::string> worker = {}) {
  return {.access = Access::kContribute, .kind = kind, .name = name, .worker = std::move(worker)};
}

Claim ToWrite(std::string_view deed, Kind kind, const std::string& name,
              std::optional<std::string> worker = {}) {
  return {Access::kWrite, deed, kind, name, std::move(worker)};
}

// Such workers set the model's weights whenever they refresh the server's copy.
constexpr std::string_view kStepOnWorkers =
    "train a model whose workers take the steps, as they send the server its weights";

}  // namespace

Claim ClaimOf(const v1::PushRequest& request) {
  const v1::PushHeader& header = request.header();
  // Every worker starts by offering to create the model.
  if (header.has_expected() && header.expected().number() == 0)
    return ToContribute(Kind::kModel, header.model(), header.worker());
  return ToWrite("push weights", Kind::kModel, header.model(), header.worker());
}

Claim ClaimOf(const v1::PullRequest& request) {
  return ToRead(Kind::kModel, request.model(), request.worker());
}

Claim ClaimOf(const v1::WatchRequest& request) { return ToRead(Kind::kModel, request.model()); }

Claim ClaimOf(const v1::DeleteModelRequest& request) {
  return ToWrite("delete a model", Kind::kModel, request.model());
}

Claim ClaimOf(const v1::ConfigureRequest& request) {
  if (request.replace()) return ToWrite("change settings", Kind::kModel, request.model());
  return ToContribute(Kind::kModel, request.model());
}

Claim ClaimOf(const v1::StepRequest& request) {
  const v1::StepHeader& header = request.header();
  return ToContribute(Kind::kModel, header.model(), header.contributor().worker());
}

Claim ClaimOf(const v1::AllReduceRequest& request) {
  const v1::AllReduceHeader& header = request.header();
  const std::string& worker = header.contributor().worker();
  if (!header.has_worker_step()) return ToContribute(Kind::kGroup, header.group(), worker);
  return ToWrite(kStepOnWorkers, Kind::kModel, header.worker_step().model(), worker);
}

Claim ClaimOf(const v1::JoinRequest& request) {
  return request.has_group() ? ToContribute(Kind::kGroup, request.group(), request.worker())
                             : ToContribute(Kind::kModel, request.model(), request.worker());
}

Claim ClaimOf(const v1::HistoryRequest& request) { return ToRead(Kind::kModel, request.model()); }

Claim ClaimOf(const v1::GetOptimizerStateRequest& request) {
  return ToRead(Kind::kModel, request.model());
}

Claim ClaimOf(const v1::SetOptimizerStateRequest& request) {
  const v1::SetOptimizerStateHeader& header = request.header();
  const v1::Restore& restore = header.restore();
  std::optional<std::string> worker;
  if (header.has_restore()) worker = restore.worker();
  // A restore that changes nothing asks whether others are training.
  if (restore.keep_state() && !restore.has_steps() && restore.refreshes() == 0 &&
      request.chunk().tensors().empty()) {
    return ToContribute(Kind::kModel, header.model(), worker);
  }
  return ToWrite("set weights, optimizer state or the schedule, as by loading a checkpoint",
                 Kind::kModel, header.model(), worker);
}

Claim ClaimOf(const v1::GetWritesRequest& request) {
  return ToRead(Kind::kModel, request.model(), request.worker());
}

Claim ClaimOf(const v1::CatchUpRequest& request) {
  return ToWrite("make a shard catch up", Kind::kModel, request.model());
}

Claim ClaimOf(const v1::RefreshRequest& request) {
  return ToWrite(kStepOnWorkers, Kind::kModel, request.model(), request.worker());
}

Claim ClaimOf(const v1::CreateTableRequest& request) {
  return ToContribute(Kind::kTable, request.table());
}

Claim ClaimOf(const v1::GetTableRequest& request) { return ToRead(Kind::kTable, request.table()); }

Claim ClaimOf(const v1::DeleteTableRequest& request) {
  return ToWrite("delete a table", Kind::kTable, request.table());
}

Claim ClaimOf(const v1::PutRequest& request) {
  return ToContribute(Kind::kTable, request.header().table(), request.header().worker());
}

Claim ClaimOf(const v1::DrainRequest& request) {
  return ToWrite("drain a queue", Kind::kTable, request.header().table());
}

Claim ClaimOf(const v1::SampleRequest& request) { return ToRead(Kind::kTable, request.table()); }

Claim ClaimOf(const v1::UpdatePrioritiesRequest& request) {
  return ToWrite("change priorities", Kind::kTable, request.table());
}

Claim ClaimOf(const v1::GetActivityRequest& request) {
  return request.has_group() ? ToRead(Kind::kGroup, request.group())
                             : ToRead(Kind::kModel, request.model());
}

Claim ClaimOf(const v1::CheckpointRequest& request) {
  return ToWrite("take a checkpoint", Kind::kModel, request.model());
}

Claim ClaimOf(const v1::ListCheckpointsRequest& request) {
  return ToRead(Kind::kModel, request.model());
}

Claim ClaimOf(const v1::RollbackRequest& request) {
  return ToWrite("roll a model back", Kind::kModel, request.model());
}

Claim ClaimOf(const v1::EvictRequest& request) {
  Claim claim = ToWrite("evict a worker, or let one in again", Kind::kModel, request.model());
  claim.over_others = true;
  return claim;
}

Authority AuthorityFor(Backend& backend, const grpc::ServerContextBase& context) {
  return [&reducers = backend.reducers, token = backend.tokens != nullptr
                                                    ? backend.tokens->AuthorityOf(context)
                                                    : nullptr](const Claim& claim) {
    if (token) GW_RETURN_IF_ERROR(token(claim));
    const bool takes_part = claim.kind == Kind::kModel && claim.access != Access::kRead;
    return takes_part && claim.worker ? reducers.CheckNotEvicted(claim.name, *claim.worker)
                                      : absl::OkStatus();
  };
}

}  // namespace gradwire::server
