// The client for a queue on the server. Producers put items (tensors with metadata), and consumers
// drain them, oldest first. Each item is delivered at least once, unless it is dropped. An item's
// tensors are called its fields. Get a Queue from Client::OpenQueue. docs/data.md is the guide.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/table.h"
#include "gradwire/tensor.h"

namespace gradwire {

namespace internal {
class Connection;
}

// Options for Client::OpenQueue.
struct QueueOptions {
  // The maximum number of items. Required to create a queue.
  uint64_t capacity = 0;
  // The maximum total size of the items' tensors. With 0, only the server's --table-memory applies.
  uint64_t max_bytes = 0;
  // If true, a full queue drops its oldest items instead of making producers wait.
  bool drop_oldest = false;
  // If true, changes are written to disk before they are confirmed, and so survive a crash.
  // Requires a server with a state folder.
  bool durable = false;
  // An incomplete group is dropped once it has had no new item for this long. By default, that is
  // 10 minutes.
  std::optional<Seconds> group_timeout;
};

// Options for Queue::Put.
struct PutOptions {
  Metadata metadata;
  // The version of the weights that produced the item. See DrainOptions::not_older_than.
  std::optional<Version> produced_by;
  // How long to wait for room in a full queue before failing with TABLE_FULL.
  Seconds wait{};
  Encoding compression = Encoding::kNone;
  // The name of the item's group, and the number of items that complete it. Set both or neither. A
  // group is lent only when it is complete, and is lent, acknowledged and dropped whole.
  std::string group;
  uint64_t group_size = 0;
  // Makes the put safe to repeat, even in another process. A put that has the same id as one of
  // this worker's recent puts adds nothing.
  std::string request_id;
};

// Options for Queue::Drain.
struct DrainOptions {
  // The maximum number of items to take. 0 means no limit. Groups are never split, and if the first
  // is larger than this, it is lent alone.
  uint64_t max_items = 0;
  // Drain waits up to `wait` for this many items, and then takes whatever is there, possibly none.
  uint64_t min_items = 1;
  Seconds wait{};
  // If set, items whose `produced_by` is older than this version are dropped from the queue.
  std::optional<Version> not_older_than;
  // If set, unacknowledged items return to the queue after this long, even if the consumer is still
  // connected.
  std::optional<Seconds> lease;
  // An item is set aside, out of ordinary drains, after five failed deliveries. If true, Drain
  // takes only those items.
  bool set_aside = false;
  // Take only items that have all of these fields.
  std::vector<std::string> having;
  // Take only items that lack one or more of these fields, in order to add them with
  // Loan::AddFields. Such a drain is a stage: acknowledging its items does not remove them.
  std::vector<std::string> lacking;
  // If set, fetch only these fields, and take only items that have them.
  std::optional<std::vector<std::string>> fields;
  // If true, take the newest items first. The items of a group keep their order.
  bool newest_first = false;
};

// One entry of a queue: its id, its metadata and its tensors.
struct Item : ItemInfo {
  std::vector<Tensor> tensors;
};

// The items that one Drain has lent to this consumer. They stay in the queue until they are
// acknowledged, and return to its front if the Loan is destroyed first. A group is removed only
// if all of its items are acknowledged, and otherwise returns whole. Not thread-safe.
class Loan {
 public:
  Loan(Loan&&) noexcept;
  Loan& operator=(Loan&&) noexcept;
  ~Loan();

  const std::vector<Item>& items() const;
  // Returns items() cut into groups. An item that is in no group comes alone.
  std::vector<std::span<const Item>> groups() const;
  // For a stage only: adds fields to an item, replacing any of the same names. They take effect
  // when the item, with all of its group, is acknowledged. If the server refuses them, the loan
  // ends.
  absl::Status AddFields(uint64_t id, std::span<const TensorView> fields,
                         Encoding compression = Encoding::kNone);
  // Acknowledges the given items, which removes them from the queue or, in a stage, passes them on.
  // The server confirms this only when the loan ends: in Close, or in the Ack or Release that
  // settles the last item.
  absl::Status Ack(std::span<const uint64_t> ids);
  // Acknowledges all items that have not yet been acknowledged or released.
  absl::Status Ack();
  // Returns unprocessed items to the queue. This does not count as a failed delivery.
  absl::Status Release(std::span<const uint64_t> ids);
  // Ends the loan, and returns the remaining items to the queue. If Close fails, items that were
  // acknowledged may be delivered again too.
  absl::Status Close();

 private:
  friend class Queue;
  struct State;

  explicit Loan(std::unique_ptr<State> state);
  // Acknowledges or releases `ids`, and closes the loan if no item remains.
  absl::Status Settle(std::span<const uint64_t> ids, bool acknowledge);

  std::unique_ptr<State> state_;
};

// Options for Collate.
struct CollateOptions {
  // The values to pad with, each a tensor of one element that has its field's name and type. Other
  // fields are padded with zeros.
  std::vector<TensorView> pad;
  // The fields to pad before their values, and not after them.
  std::vector<std::string> left;
};

// The result of Collate. Both lists are in the order of the first item's fields, and have their
// names.
struct Collated {
  // Each field's values, stacked along a new first dimension.
  std::vector<Tensor> tensors;
  // For each field that is not a scalar, booleans of the shape (items, longest length). They are
  // false where the field is padded.
  std::vector<Tensor> masks;
};

// Stacks the fields of `items`, and pads each to its longest first dimension. The items must have
// the same fields, and a field must have the same type and the same other dimensions in all of
// them.
absl::StatusOr<Collated> Collate(std::span<const Item> items, const CollateOptions& options = {});

// A handle to one queue on the server. Copies share a connection. Thread-safe.
class Queue {
 public:
  // Adds one item, made of `tensors`, to the back of the queue.
  absl::StatusOr<PutResult> Put(std::span<const TensorView> tensors,
                                const PutOptions& options = {}) const;
  // Borrows the oldest items that `options` allows. Call Loan::Ack once they are processed, to
  // remove them.
  absl::StatusOr<Loan> Drain(const DrainOptions& options = {}) const;
  // Waits up to `wait` for the queue to have room for an item of `size_bytes`, and returns whether
  // it does. The room is not reserved, so another producer may take it first. With a
  // `group_size`, the question is about a new group of that many such items.
  absl::StatusOr<bool> HasRoom(uint64_t size_bytes = 0, Seconds wait = {},
                               uint64_t group_size = 0) const;
  // Returns the queue's settings, size and counters.
  absl::StatusOr<TableInfo> Info() const;

 private:
  friend class Client;

  Queue(std::shared_ptr<internal::Connection> connection, std::string name)
      : connection_(std::move(connection)), name_(std::move(name)) {}

  std::shared_ptr<internal::Connection> connection_;
  std::string name_;
};

}  // namespace gradwire
