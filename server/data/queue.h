// Defines Queue, the kind of table that passes items from producers to consumers. The Data
// service's Put handler uses a QueueProducer, and its Drain handler a QueueConsumer.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/data/entry_index.h"
#include "server/data/open_groups.h"
#include "server/data/queue_entry.h"
#include "server/data/table.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

class QueueProducer;

// Delivers items, each a bundle of tensors, at least once. An item is lent to a consumer, and
// removed only when the consumer acknowledges it. After kMaxFailedDeliveries failed deliveries, an
// item is set aside, and ordinary drains skip it. All of this happens to whole entries, so the
// items of a group share their fate. Thread-safe.
class Queue final : public Table {
 public:
  Queue(std::string name, TableSettings settings, uint64_t first_id, TableMemory& memory,
        Journal* journal, std::function<Moment()> now)
      : Table(std::move(name), settings, first_id, memory, journal), now_(std::move(now)) {}

  // Allocates an item's tensors, or those that a stage adds to one.
  Bundle Allocate(std::shared_ptr<const Layout> layout) const {
    return AllocateFields(std::move(layout), memory_.pool());
  }
  // Returns whether a full queue drops its oldest items. In such a queue, QueueProducer::Admit
  // reserves no memory, so the caller must reserve memory for the upload itself.
  bool drops_oldest() const { return std::get<QueueSettings>(settings().kind).drop_oldest; }

  bool HasRoom(uint64_t size_bytes, uint64_t group_size) override;
  // Drops the incomplete groups that have had no new item for `group_timeout`.
  void Tick() override;
  absl::Status Restore(const PutRecord& record) override;
  // Marks a restored entry as set aside, at startup.
  void RestoreAside(uint64_t id);

 private:
  friend class QueueConsumer;
  friend class QueueProducer;

  // What a Put needs of the queue.
  struct Demand {
    ItemSize size;
    // The places that it takes of `capacity`: one for a lone item, the whole group's for a group's
    // first item, and none for its other items.
    uint64_t places = 1;
    // The size of the items that its group already has.
    ItemSize group;
  };
  // Why an entry leaves the queue.
  enum class Departure : uint8_t { kRemoved, kOverflow, kStale, kExpired };

  uint64_t max_bytes() const {
    return settings().max_bytes > 0 ? settings().max_bytes : UINT64_MAX;
  }
  // Returns the room to keep free for each later item of a group. Without it, groups could fill
  // `max_bytes` or the tables' memory so that none can be completed.
  ItemSize RoomPerLaterItem(ItemSize first, uint64_t group_size) const;
  // Returns whether no consumer can make room. The groups that have begun may then exceed the
  // limits, since their later items would otherwise wait for each other.
  bool HasNothingToDrain() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return available_.items() == 0 && info_.lent == 0;
  }

  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) override;
  // Returns TOO_LARGE if `demand` can never be met, and TABLE_FULL if `capacity` or `max_bytes`
  // leaves no room for it now.
  absl::Status CheckRoom(const Demand& demand) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Returns the error that describes `shortage`, or OK for kNone.
  absl::Status Refusal(TableMemory::Shortage shortage) const;

  // Stores a new item, whose memory has been charged.
  void Store(QueueItem item) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Puts an entry in `available_`, or in `aside_` if it is set aside.
  void Shelve(QueueEntry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Sets an entry aside or undoes that, in the journal too. The entry must be lent.
  void SetAside(QueueEntry& entry, bool aside) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Accounts for an entry that leaves the queue, but does not release its memory charge.
  void Deduct(const QueueEntry& entry, Departure why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Erases an entry from the journal, if the queue has one.
  void Erase(const QueueEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Deducts and erases an entry, and releases its memory charge.
  void Forget(const QueueEntry& entry, Departure why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::function<Moment()> now_;
  // The entries that can be lent.
  EntryIndex available_ ABSL_GUARDED_BY(mutex_);
  // The entries that are set aside and not lent.
  EntryIndex aside_ ABSL_GUARDED_BY(mutex_);
  OpenGroups open_groups_ ABSL_GUARDED_BY(mutex_);
  // The tensor bytes of the items that are lent or set aside. Such items are never dropped.
  uint64_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // The places that are kept for items that stages will return, and for the admitted uploads that
  // have none in `open_groups_`.
  uint64_t kept_places_ ABSL_GUARDED_BY(mutex_) = 0;
  // The tensor bytes of the items that are admitted but still being uploaded.
  uint64_t arriving_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  // Producers are admitted in arrival order, so that small items cannot starve a large one.
  std::list<QueueProducer*> waiting_producers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
