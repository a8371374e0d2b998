// The Data service's handlers for queues: Put adds an item, and Drain lends items to a consumer
// until it acknowledges them. They are declared in data_calls.h.

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/table_messages.h"
#include "server/rpc/data_calls.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

absl::StatusOr<ItemInfo> ItemOf(const v1::PutHeader& header) {
  ItemInfo item{.metadata = {header.metadata().begin(), header.metadata().end()},
                .produced_by = wire::VersionIf(header.has_produced_by(), header.produced_by())};
  GW_RETURN_IF_ERROR(CheckMetadata(item.metadata));
  if (header.produced_by().epoch().size() > kMaxEpochBytes) {
    return Error(Reason::kLimitExceeded, "the epoch of produced_by has more than ", kMaxEpochBytes,
                 " bytes: give a version as a pull or a push returned it");
  }
  return item;
}

absl::StatusOr<Queue::DrainFilter> DrainFilterOf(const v1::DrainHeader& header) {
  if (header.max_items() > 0 && header.min_items() > header.max_items()) {
    return Error(Reason::kInvalidRequest, "min_items, ", header.min_items(),
                 ", is above max_items, ", header.max_items(), ": lower it");
  }
  if (header.has_lease() && wire::FromProto(header.lease()) <= Seconds::zero()) {
    return Error(Reason::kInvalidRequest, "the lease must be above 0: leave it unset for none");
  }
  const bool is_below_zero = header.not_older_than().number() > INT64_MAX;
  return Queue::DrainFilter{
      header.max_items(), std::max<uint64_t>(header.min_items(), 1),
      wire::VersionIf(header.has_not_older_than() && !is_below_zero, header.not_older_than()),
      header.set_aside()};
}

// Waits for the requested minimum of items, and lends them to `consumer`. When the wait times out,
// lends whatever is available, which may be nothing.
Task<absl::Status> Borrow(Backend& backend, Call& call, Queue& queue, Queue::Consumer& consumer,
                          const v1::DrainHeader& header) {
  GW_CO_ASSIGN_OR_RETURN(Queue::DrainFilter filter, DrainFilterOf(header));
  const auto borrow = [&] {
    GW_ASSIGN_OR_RETURN(const bool lent, consumer.Borrow(filter));
    return lent ? absl::OkStatus() : Error(Reason::kTooFewRows);
  };
  const absl::Status status =
      co_await KeepTrying(backend, call, queue, DeadlineOf(header.wait()), borrow);
  if (ReasonOf(status) != Reason::kTooFewRows) co_return status;
  filter.min_items = 0;
  co_return borrow();
}

Task<absl::Status> SendItems(Backend& backend, DrainCall& call, const Queue::Consumer& consumer,
                             Call::Check still_lent) {
  for (const Queue::Item& item : consumer.items()) {
    *call.response().mutable_item() = wire::ToProto(item.info);
    Sender sender(backend, call, {item.bundle, SelectAll(item.bundle->layout())},
                  v1::ENCODING_UNSPECIFIED, still_lent);
    GW_CO_RETURN_IF_ERROR(co_await sender.SendTo(call));
  }
  call.response().set_end(true);
  co_return co_await call.Write(IoTimeout::kIdleTimeout, still_lent);
}

}  // namespace

Task<absl::StatusOr<PutResult>> PutItem(Backend& backend, PutCall& call, Queue& queue,
                                        const v1::PutHeader& header, const RequestId& request) {
  const Time deadline = DeadlineOf(header.wait());
  const auto no_priorities = [&] {
    if (call.request().priorities().empty()) return absl::OkStatus();
    return Error(Reason::kInvalidRequest, "table ", Quoted(queue.name()),
                 " is a queue, and takes no priorities: leave them out");
  };
  GW_CO_RETURN_IF_ERROR(no_priorities());
  Queue::Item item;
  GW_CO_ASSIGN_OR_RETURN(item.info, ItemOf(header));
  Account& account = backend.memory.general();
  Upload upload(backend, call, backend.max_tensors, no_priorities);
  GW_CO_ASSIGN_OR_RETURN(const auto sent, co_await upload.ReadSpecs(account));
  GW_CO_RETURN_IF_ERROR(RefuseParts(*sent));
  GW_CO_ASSIGN_OR_RETURN(const auto layout, Decoded(sent));
  item.size = Queue::SizeOf(*layout, item.info);

  Queue::Producer producer(queue, item.size);
  std::optional<PutResult> result;
  bool is_waiting = false;
  const auto admit = [&] {
    // Check for a repeat every time: an earlier attempt of this request may have filled the queue.
    GW_ASSIGN_OR_RETURN(result, queue.Repeated(request));
    absl::Status status = result ? absl::OkStatus() : producer.Admit();
    const bool will_wait = ReasonOf(status) == Reason::kMemoryFull ||
                           (ReasonOf(status) == Reason::kTableFull && Clock::now() < deadline);
    if (will_wait && !std::exchange(is_waiting, true)) GW_RETURN_IF_ERROR(upload.CheckRoomToWait());
    return status;
  };
  GW_CO_RETURN_IF_ERROR(co_await KeepTrying(backend, call, queue, deadline, admit));
  if (result) co_return *result;
  Reservation in_transit;
  if (queue.drops_oldest()) {
    GW_CO_ASSIGN_OR_RETURN(in_transit,
                           co_await upload.Reserve(account, item.size.memory, Claimant::kUpload,
                                                   "an item for " + Quoted(queue.name())));
  }
  item.bundle = std::make_shared<SharedBundle>(queue.Allocate(layout));
  GW_CO_RETURN_IF_ERROR(co_await upload.ReadBytes(*sent, [&](const Run& run) {
    return DecodeRun(*sent, run, item.bundle->contents().tensors[run.tensor].get());
  }));
  item.bundle->Advance(item.bundle->end());
  // The Put never waits at this point, because a push or a round might need the memory it holds.
  in_transit = {};
  co_return producer.Add(request, item);
}

Task<absl::Status> ServeDrain(Backend& backend, DrainCall& call) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::DrainHeader header = call.request().header();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Queue> queue,
                         backend.tables.FindQueue(header.table()));
  Queue::Consumer consumer(*queue);
  GW_CO_RETURN_IF_ERROR(consumer.Settle(call.request().acknowledge(), call.request().release()));
  GW_CO_RETURN_IF_ERROR(co_await Borrow(backend, call, *queue, consumer, header));

  const Time lease_ends = header.has_lease() ? DeadlineOf(header.lease()) : Time::max();
  call.SetAlarm(lease_ends);
  const Signal::Subscription deletion = queue->deleted().Subscribe(call.waker());
  const auto still_lent = [&] {
    if (Clock::now() < lease_ends) return queue->status();
    return Error(Reason::kLeaseExpired,
                 "the lease ended, and the items that were not acknowledged ", "are back in queue ",
                 Quoted(queue->name()), ": take fewer items, or ask for a longer lease");
  };
  GW_CO_RETURN_IF_ERROR(co_await SendItems(backend, call, consumer, still_lent));
  while (!consumer.settled()) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read(IoTimeout::kUnlimited, still_lent));
    if (!more) break;
    if (call.request().has_header()) {
      co_return Error(Reason::kInvalidRequest, "a Drain has one header: start a new call for more");
    }
    GW_CO_RETURN_IF_ERROR(consumer.Settle(call.request().acknowledge(), call.request().release()));
  }
  call.SetAlarm(Time::max());
  co_return co_await AwaitDurable(backend, call,
                                  queue->settings().durable && !consumer.items().empty());
}

}  // namespace gradwire::server
