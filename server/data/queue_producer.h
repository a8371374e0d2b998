// Defines QueueProducer, through which one Put gets room in a Queue and adds its item.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/data/queue.h"

namespace gradwire::server {

// Holds a Put's position among the waiting producers, and after admission the room for its item.
// Destroying it gives up both. The queue must outlive it. Not thread-safe.
//
// In a queue that makes producers wait, a group's first Put takes the places of the whole group,
// and its other Puts pass the producers that are waiting. A group that has begun can therefore be
// completed, however full the queue is.
class QueueProducer {
 public:
  QueueProducer(Queue& queue, ItemInfo item, const Layout& layout)
      : queue_(queue), item_(std::move(item)), size_(SizeOfItem(layout, item_)) {}
  QueueProducer(const QueueProducer&) = delete;
  ~QueueProducer();

  ItemSize size() const { return size_; }
  const std::string& group() const { return item_.group; }

  // Tries to reserve room for the item, and returns OK if it did. After TABLE_FULL or MEMORY_FULL,
  // the producer keeps its position, and a later call may succeed.
  absl::Status Admit();
  // Appends the item, or returns the original result if `request` is a repeat. Admit must have
  // succeeded. A drop_oldest queue drops items here, not in Admit.
  absl::StatusOr<PutResult> Add(const RequestId& request, Bundle tensors);

 private:
  // Returns the incomplete group that the item belongs to, or null. Fails if its size is another.
  absl::StatusOr<const OpenGroups::Group*> FindGroup() const
      ABSL_SHARED_LOCKS_REQUIRED(queue_.mutex_);
  Queue::Demand DemandWith(const OpenGroups::Group* group) const;
  // Charges for the item's memory, if that leaves what the incomplete groups need.
  TableMemory::Shortage Charge(const Queue::Demand& demand)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Gives up the places and the tensor bytes that Admit has reserved, but not the memory charge.
  void EndUpload() ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);
  // Drops the oldest entries and incomplete groups, other than the item's own `group`, until the
  // item fits, and charges for its memory. Returns what it dropped, which the caller must erase
  // from the journal. On failure, drops nothing.
  absl::StatusOr<std::vector<QueueEntry>> DropToFit(const OpenGroups::Group* group)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(queue_.mutex_);

  Queue& queue_;
  const ItemInfo item_;
  const ItemSize size_;
  std::optional<std::list<QueueProducer*>::iterator> waiting_position_;
  bool admitted_ = false;
  // After admission, either the serial number of the open group that has the item's place, or the
  // producer's own share of the queue's kept places.
  uint64_t group_serial_ = 0;
  uint64_t places_ = 0;
};

}  // namespace gradwire::server
