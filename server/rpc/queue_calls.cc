// The Data service's handlers for queues: Put adds an item, and Drain lends items to a consumer
// until it acknowledges them, and receives the fields that a stage adds. They are declared in
// data_calls.h.

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "common/wire/table_messages.h"
#include "server/data/queue_consumer.h"
#include "server/data/queue_producer.h"
#include "server/rpc/data_calls.h"
#include "server/rpc/sender.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

// The most field names in a Drain's header, and their most bytes. A queue keeps its recent filters.
constexpr size_t kMaxFilterNames = 1024;
constexpr size_t kMaxFilterBytes = 64 * kKiB;

absl::StatusOr<ItemInfo> ItemOf(const v1::PutHeader& header) {
  ItemInfo item{.metadata = {header.metadata().begin(), header.metadata().end()},
                .produced_by = wire::VersionIf(header.has_produced_by(), header.produced_by()),
                .group = header.group(),
                .group_size = header.group_size()};
  GW_RETURN_IF_ERROR(CheckMetadata(item.metadata));
  GW_RETURN_IF_ERROR(CheckLabel("the group's name", item.group));
  if (item.group.empty() != (item.group_size == 0)) {
    return Error(Reason::kInvalidRequest,
                 "a group needs a name and a size: give both group and group_size");
  }
  if (header.produced_by().epoch().size() > kMaxEpochBytes) {
    return Error(Reason::kLimitExceeded, "the epoch of produced_by has more than ", kMaxEpochBytes,
                 " bytes: give a version as a pull or a push returned it");
  }
  return item;
}

std::vector<std::string> SortedOnce(std::vector<std::string> names) {
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

absl::StatusOr<FieldFilter> FieldFilterOf(const v1::DrainHeader& header) {
  size_t count = 0;
  size_t bytes = 0;
  for (const auto* names : {&header.having(), &header.lacking(), &header.fields().names()}) {
    for (const std::string& name : *names) {
      if (name.empty() || name.size() > kMaxTensorNameBytes) {
        return Error(Reason::kInvalidRequest, "no field can be called ", Quoted(name),
                     ": give a tensor's name, of 1 to ", kMaxTensorNameBytes, " bytes");
      }
      ++count;
      bytes += name.size();
    }
  }
  if (count > kMaxFilterNames || bytes > kMaxFilterBytes) {
    return Error(Reason::kLimitExceeded, "the drain names ", count, " fields in ",
                 FormatBytes(bytes), ", and the limits are ", kMaxFilterNames, " and ",
                 FormatBytes(kMaxFilterBytes), ": name fewer");
  }
  std::vector<std::string> having(header.having().begin(), header.having().end());
  having.insert(having.end(), header.fields().names().begin(), header.fields().names().end());
  FieldFilter filter{SortedOnce(std::move(having)),
                     SortedOnce({header.lacking().begin(), header.lacking().end()})};
  for (const std::string& name : filter.lacking) {
    if (!std::ranges::binary_search(filter.having, name)) continue;
    return Error(Reason::kInvalidRequest, "items cannot both have and lack ", Quoted(name),
                 ": take it out of `lacking`, or out of `having` and `fields`");
  }
  return filter;
}

absl::StatusOr<DrainFilter> DrainFilterOf(const v1::DrainHeader& header) {
  if (header.max_items() > 0 && header.min_items() > header.max_items()) {
    return Error(Reason::kInvalidRequest, "min_items, ", header.min_items(),
                 ", is above max_items, ", header.max_items(), ": lower it");
  }
  if (header.has_lease() && wire::FromProto(header.lease()) <= Seconds::zero()) {
    return Error(Reason::kInvalidRequest, "the lease must be above 0: leave it unset for none");
  }
  // Such a number is the result of a caller's subtraction that went below 0, and drops nothing.
  const bool is_below_zero = header.not_older_than().number() > INT64_MAX;
  GW_ASSIGN_OR_RETURN(FieldFilter fields, FieldFilterOf(header));
  return DrainFilter{
      header.max_items(),
      std::max<uint64_t>(header.min_items(), 1),
      wire::VersionIf(header.has_not_older_than() && !is_below_zero, header.not_older_than()),
      header.set_aside(),
      std::move(fields),
      header.newest_first()};
}

// Waits for the requested minimum of items, and lends them to `consumer`. When the wait times out,
// lends whatever is available, which may be nothing.
Task<absl::Status> Borrow(Backend& backend, Call& call, Queue& queue, QueueConsumer& consumer,
                          Time deadline) {
  const auto borrow = [&] {
    GW_ASSIGN_OR_RETURN(const bool lent, consumer.Borrow());
    return lent ? absl::OkStatus() : Error(Reason::kTooFewRows);
  };
  const absl::Status status = co_await KeepTrying(backend, call, queue, deadline, borrow);
  if (ReasonOf(status) != Reason::kTooFewRows) co_return status;
  co_return consumer.Borrow(/*take_any=*/true).status();
}

// Returns the fields of an item that `header` asks for.
std::shared_ptr<const Selection> FieldsToSend(const Layout& layout, const v1::DrainHeader& header) {
  if (!header.has_fields()) return SelectAll(layout);
  auto selection = std::make_shared<Selection>();
  for (const std::string& name : header.fields().names())
    if (const std::optional<uint32_t> index = layout.Find(name)) selection->push_back(*index);
  std::ranges::sort(*selection);
  selection->erase(std::ranges::unique(*selection).begin(), selection->end());
  return selection;
}

Task<absl::Status> SendItems(Backend& backend, DrainCall& call, const QueueConsumer& consumer,
                             const v1::DrainHeader& header, Call::Check still_lent) {
  for (const QueueEntry& entry : consumer.entries()) {
    for (const QueueItem& item : entry.items) {
      *call.response().mutable_item() = wire::ToProto(item.info);
      Sender sender(backend, call, {item.bundle, FieldsToSend(item.bundle->layout(), header)},
                    v1::ENCODING_UNSPECIFIED, still_lent);
      GW_CO_RETURN_IF_ERROR(co_await sender.SendTo(call));
    }
  }
  call.response().set_end(true);
  co_return co_await call.Write(IoTimeout::kIdleTimeout, still_lent);
}

bool StartsFields(const v1::DrainRequest& request) {
  return request.add_to() != 0 || request.has_chunk();
}

// Receives the bundle that starts in the call's current request, gives it to `consumer`, and
// answers.
Task<absl::Status> ReceiveFields(Backend& backend, DrainCall& call, Queue& queue,
                                 QueueConsumer& consumer, Call::Check still_lent) {
  const uint64_t id = call.request().add_to();
  const auto check_message = [&] {
    const v1::DrainRequest& request = call.request();
    if (request.acknowledge().empty() && request.release().empty() &&
        (request.add_to() == 0 || request.add_to() == id)) {
      return still_lent();
    }
    return Error(Reason::kInvalidRequest, "a message with fields for item ", id,
                 " is also about other things: send those after the chunk with `last` set");
  };
  GW_CO_RETURN_IF_ERROR(check_message());
  Upload upload(backend, call, backend.max_tensors, check_message);
  GW_CO_ASSIGN_OR_RETURN(const auto sent, co_await upload.ReadSpecs(backend.memory.general()));
  GW_CO_RETURN_IF_ERROR(RefuseParts(*sent));
  GW_CO_ASSIGN_OR_RETURN(const auto layout, Decoded(sent));
  bool is_waiting = false;
  const auto admit = [&] {
    GW_RETURN_IF_ERROR(still_lent());
    absl::Status status = consumer.AdmitFields(id, *layout, backend.max_tensors);
    const bool will_wait =
        ReasonOf(status) == Reason::kMemoryFull || ReasonOf(status) == Reason::kTableFull;
    if (will_wait && !std::exchange(is_waiting, true)) GW_RETURN_IF_ERROR(upload.CheckRoomToWait());
    return status;
  };
  // The wait has an end, because this stage's own fields may be what fills the memory.
  const Time deadline = After(Clock::now(), backend.calls.idle_timeout());
  GW_CO_RETURN_IF_ERROR(co_await KeepTrying(backend, call, queue, deadline, admit));
  Bundle fields = queue.Allocate(layout);
  GW_CO_RETURN_IF_ERROR(co_await upload.DecodeInto(*sent, fields));
  consumer.AddFields(id, std::move(fields));
  call.response().set_added_to(id);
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
  GW_CO_ASSIGN_OR_RETURN(ItemInfo item, ItemOf(header));
  Account& account = backend.memory.general();
  Upload upload(backend, call, backend.max_tensors, no_priorities);
  GW_CO_ASSIGN_OR_RETURN(const auto sent, co_await upload.ReadSpecs(account));
  GW_CO_RETURN_IF_ERROR(RefuseParts(*sent));
  GW_CO_ASSIGN_OR_RETURN(const auto layout, Decoded(sent));

  QueueProducer producer(queue, std::move(item), *layout);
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
    GW_CO_ASSIGN_OR_RETURN(
        in_transit, co_await upload.Reserve(account, producer.size().memory, Claimant::kUpload,
                                            "an item for " + Quoted(queue.name())));
  }
  Bundle tensors = queue.Allocate(layout);
  GW_CO_RETURN_IF_ERROR(co_await upload.DecodeInto(*sent, tensors));
  // The Put never waits at this point, because a push or a round might need the memory it holds.
  in_transit = {};
  co_return producer.Add(request, std::move(tensors));
}

Task<absl::Status> ServeDrain(Backend& backend, DrainCall& call) {
  GW_CO_RETURN_IF_ERROR((co_await ReadHeader(call, /*first=*/true)).status());
  const v1::DrainHeader header = call.request().header();
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<Queue> queue,
                         backend.tables.FindQueue(header.table()));
  GW_CO_ASSIGN_OR_RETURN(DrainFilter filter, DrainFilterOf(header));
  QueueConsumer consumer(*queue, std::move(filter));
  if (StartsFields(call.request())) {
    co_return Error(Reason::kInvalidRequest,
                    "no item is lent on this call yet: add fields after the server's `end`");
  }
  GW_CO_RETURN_IF_ERROR(consumer.Settle(call.request().acknowledge(), call.request().release()));
  GW_CO_RETURN_IF_ERROR(
      co_await Borrow(backend, call, *queue, consumer, DeadlineOf(header.wait())));
  // After a crash, a stage might give other values for fields that were not on disk yet. A full
  // disk must not stop the drains that would free it.
  const bool has_added_fields = std::ranges::any_of(consumer.entries(), &QueueEntry::staged_before);
  const absl::Status saved =
      co_await AwaitDurable(backend, call, queue->settings().durable && has_added_fields);
  if (ReasonOf(saved) != Reason::kNotSaved) GW_CO_RETURN_IF_ERROR(saved);

  const Time lease_ends = header.has_lease() ? DeadlineOf(header.lease()) : Time::max();
  call.SetAlarm(lease_ends);
  const Signal::Subscription deletion = queue->deleted().Subscribe(call.waker());
  const auto still_lent = [&] {
    if (Clock::now() < lease_ends) return queue->status();
    return Error(Reason::kLeaseExpired,
                 "the lease ended, and the items that were not acknowledged are back in queue ",
                 Quoted(queue->name()), ": take fewer items, or ask for a longer lease");
  };
  GW_CO_RETURN_IF_ERROR(co_await SendItems(backend, call, consumer, header, still_lent));
  while (!consumer.settled()) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read(IoTimeout::kUnlimited, still_lent));
    if (!more) break;
    if (call.request().has_header()) {
      co_return Error(Reason::kInvalidRequest, "a Drain has one header: start a new call for more");
    }
    if (StartsFields(call.request())) {
      GW_CO_RETURN_IF_ERROR(co_await ReceiveFields(backend, call, *queue, consumer, still_lent));
      continue;
    }
    GW_CO_RETURN_IF_ERROR(consumer.Settle(call.request().acknowledge(), call.request().release()));
  }
  call.SetAlarm(Time::max());
  co_return co_await AwaitDurable(backend, call,
                                  queue->settings().durable && !consumer.entries().empty());
}

}  // namespace gradwire::server
