// The Data service's handlers for replays: Put adds rows, and Sample draws a batch of them. They
// are declared in data_calls.h.

#include <cmath>

#include "absl/random/random.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/transport.h"
#include "server/rpc/data_calls.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

// The working memory that a call needs for each row: its id, its weight or priority, and its
// position in the table.
constexpr uint64_t kBytesPerRowInTransit = 48;

uint64_t BytesInTransit(const Layout& rows) {
  return rows.plain_bytes() + rows.footprint() + rows[0].spec.shape[0] * kBytesPerRowInTransit;
}

std::string BatchOf(const Replay& replay) { return "a batch of replay " + Quoted(replay.name()); }

Bundle Allocate(std::shared_ptr<const Layout> layout, Reservation& reservation,
                const BufferPool& pool) {
  Bundle bundle{std::move(layout)};
  for (const Layout::Entry& entry : *bundle.layout) {
    bundle.tensors.push_back(reservation.Allocate(entry.plain_bytes(), pool));
  }
  return bundle;
}

}  // namespace

Task<absl::StatusOr<PutResult>> PutRows(Backend& backend, PutCall& call, Replay& replay,
                                        const v1::PutHeader& header, const RequestId& request) {
  if (!header.metadata().empty() || header.has_produced_by() || !header.group().empty() ||
      header.group_size() > 0) {
    co_return Error(
        Reason::kInvalidRequest, "table ", Quoted(replay.name()),
        " is a replay, and keeps no metadata, produced_by or group: send them as columns");
  }
  std::vector<double> priorities;
  const auto collect_priorities = [&] {
    const auto& more = call.request().priorities();
    priorities.insert(priorities.end(), more.begin(), more.end());
    if (priorities.size() <= kMaxRows) return absl::OkStatus();
    return Error(Reason::kLimitExceeded, "the Put has more than ", kMaxRows,
                 " priorities: send fewer rows at a time");
  };
  GW_CO_RETURN_IF_ERROR(collect_priorities());
  Upload upload(backend, call, backend.max_tensors, collect_priorities);
  GW_CO_ASSIGN_OR_RETURN(const auto sent, co_await upload.ReadSpecs(backend.memory.general()));
  GW_CO_RETURN_IF_ERROR(RefuseParts(*sent));
  GW_CO_RETURN_IF_ERROR(replay.CountRows(*sent).status());
  GW_CO_ASSIGN_OR_RETURN(Reservation reservation,
                         co_await upload.Reserve(backend.memory.general(), BytesInTransit(*sent),
                                                 Claimant::kUpload, BatchOf(replay)));
  const Bundle rows = Allocate(sent, reservation, backend.memory.pool());
  GW_CO_RETURN_IF_ERROR(co_await upload.DecodeInto(*sent, rows));
  co_return replay.Add(request, rows, priorities);
}

Task<absl::Status> ServeSample(Backend& backend, SampleCall& call,
                               const v1::SampleRequest& request) {
  if (!std::isfinite(request.beta()) || request.beta() < 0) {
    co_return Error(Reason::kInvalidRequest, "beta is ", request.beta(),
                    ": it must be finite and not negative");
  }
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Replay> replay,
                         backend.tables.FindReplay(request.table()));
  std::shared_ptr<const Layout> layout;
  const auto find_layout = [&] {
    GW_ASSIGN_OR_RETURN(layout, replay->BatchLayout(request.batch_size(),
                                                    std::max<uint64_t>(request.min_size(), 1)));
    return absl::OkStatus();
  };
  GW_CO_RETURN_IF_ERROR(
      co_await KeepTrying(backend, call, *replay, DeadlineOf(request.wait()), find_layout));
  GW_CO_ASSIGN_OR_RETURN(Reservation reservation,
                         co_await call.Wait(backend.memory.general().Reserve(
                             BytesInTransit(*layout), Claimant::kUpload, BatchOf(*replay))));
  // Gather the rows where a client on this host can read them.
  const auto session = backend.sessions.Find(call.header(wire::kSessionHeader));
  const auto batch = std::make_shared<SharedBundle>(
      Allocate(layout, reservation, session ? session->downloads() : backend.memory.pool()));
  const uint64_t seed =
      request.has_seed() ? request.seed() : absl::Uniform<uint64_t>(absl::BitGen());
  GW_CO_ASSIGN_OR_RETURN(const Replay::Draw draw,
                         replay->Sample(batch->contents(), request.beta(), seed));
  batch->Finish();

  for (size_t first = 0; first < draw.ids.size(); first += kNumbersPerMessage) {
    if (first > 0) GW_CO_RETURN_IF_ERROR(co_await call.Write());
    const size_t end = std::min(draw.ids.size(), first + kNumbersPerMessage);
    call.response().mutable_ids()->Add(draw.ids.data() + first, draw.ids.data() + end);
    call.response().mutable_weights()->Add(draw.weights.data() + first, draw.weights.data() + end);
    // Every message of a sample belongs to its bundle, so it needs a chunk, even an empty one.
    call.response().mutable_chunk();
  }
  Sender sender(backend, call, {batch, SelectAll(*layout), /*cache_encoding=*/false},
                request.encoding());
  co_return co_await sender.SendTo(call);
}

}  // namespace gradwire::server
