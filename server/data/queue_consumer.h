// Defines QueueConsumer, through which one Drain borrows entries of a Queue, adds fields to their
// items, and settles them.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/data/queue.h"

namespace gradwire::server {

// Says which items a Drain takes. See DrainHeader in data.proto.
struct DrainFilter {
  // 0 means no limit.
  uint64_t max_items = 0;
  uint64_t min_items = 1;
  std::optional<Version> not_older_than;
  bool set_aside = false;
  FieldFilter fields;
  bool newest_first = false;
};

// Holds the entries that are lent to one Drain. On destruction, the unsettled ones return to the
// queue as they were, each with one more failed delivery. The queue must outlive the consumer. Not
// thread-safe.
//
// A consumer whose filter has `lacking` fields is a stage. It keeps the fields that it is given to
// itself until their whole entry is acknowledged, so a stage that dies leaves nothing half done.
class QueueConsumer {
 public:
  QueueConsumer(Queue& queue, DrainFilter filter) : queue_(queue), filter_(std::move(filter)) {}
  QueueConsumer(const QueueConsumer&) = delete;
  ~QueueConsumer();

  // Borrows the entries that pass the filter. If they have fewer than `min_items` items, it returns
  // false and borrows nothing, unless `take_any` is true. Do not call it again after it has
  // returned true.
  absl::StatusOr<bool> Borrow(bool take_any = false);
  // Returns the borrowed entries in the order of delivery. A settled entry has no items.
  const std::vector<QueueEntry>& entries() const { return entries_; }

  // Charges for the memory of a bundle that is to be added to item `id`, which may have up to
  // `max_fields` fields. After TABLE_FULL or MEMORY_FULL, a later call may succeed.
  absl::Status AdmitFields(uint64_t id, const Layout& layout, size_t max_fields);
  // Keeps a bundle that AdmitFields has admitted, until its item is settled.
  void AddFields(uint64_t id, Bundle fields);

  // Settles items by id. Once all items of an entry are `acknowledged`, it is removed, or returned
  // with its new fields if this is a stage. If any of them is `released`, it is returned as it was.
  // Fails, and changes nothing, if an id was not lent to this consumer. An item that still lacks a
  // stage's field is not acknowledged, and fails the call after the others are settled.
  absl::Status Settle(std::span<const uint64_t> acknowledged, std::span<const uint64_t> released);
  // Returns whether every borrowed item has been acknowledged or released.
  bool settled() const { return settled_entries_ == entries_.size(); }

 private:
  // The state of one borrowed item.
  struct LentItem {
    uint64_t id;
    // Where the item is in `entries_`.
    size_t entry;
    size_t position;
    bool settled = false;
    std::vector<Bundle> additions;
    size_t added_fields = 0;
  };
  // The state of one borrowed entry.
  struct Progress {
    size_t settled_items = 0;
    bool released = false;
  };

  bool is_stage() const { return !filter_.fields.lacking.empty(); }
  // Returns the state of the item with this id, or null if it was not lent to this consumer.
  LentItem* Find(uint64_t id);
  // Fails if a stage has not given `item` every field that it was to add.
  absl::Status CheckAdded(const LentItem& item) const;

  // Drops the stale entries of `view`. Starts at `end`, and stops once it has passed `enough` fresh
  // items.
  void DropStale(const EntryIndex::View& view, EntryIndex::End end, uint64_t enough)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Settles one item, and its entry if that was the last.
  void SettleItem(LentItem& item, bool release) ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Takes an entry out of `entries_` and out of the queue's counts of what is lent.
  QueueEntry EndLoan(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Gives an entry's items the fields that were added to them, in the journal too.
  void CommitFields(QueueEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Frees the fields that were added to an entry's items.
  void DiscardFields(const QueueEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Returns an entry whose loan has ended to the queue.
  void Return(QueueEntry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);

  Queue& queue_;
  const DrainFilter filter_;
  std::vector<QueueEntry> entries_;
  // Indexed like `entries_`.
  std::vector<Progress> progress_;
  // In the order of their ids.
  std::vector<LentItem> items_;
  size_t settled_entries_ = 0;
  // The memory that is charged for fields that no item has yet.
  uint64_t pending_memory_ = 0;
};

}  // namespace gradwire::server
