// Defines OpenGroups, which gathers the items of a Queue's groups until they are complete.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/linked_hash_map.h"
#include "server/data/queue_entry.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// The incomplete groups of one queue, by name, and the room that they still need. Not thread-safe.
class OpenGroups {
 public:
  struct Group {
    // Returns whether the group lacks more items than are being uploaded.
    bool has_vacancy() const { return entry.items.size() + arriving < size; }

    // Tells this group from the others that have had its name. It is never 0.
    uint64_t serial = 0;
    uint64_t size = 0;
    // The room that is kept free for each item that the group lacks.
    ItemSize per_item;
    // The number of Puts that were admitted as members, and are still uploading.
    uint64_t arriving = 0;
    Time last_active;
    QueueEntry entry;
  };

  // Returns the group of this name, or null. The result is valid until the next change.
  const Group* Find(const std::string& name) const;
  // Returns the group whose first item has the lowest id above `after`, or null.
  const Group* Next(uint64_t after) const;

  // The number of items that the groups have, and that they will have when they are complete.
  uint64_t items() const { return items_; }
  uint64_t places() const { return places_; }
  // The room that is kept free for the items whose uploads have not begun.
  ItemSize reserved() const { return reserved_; }

  // Notes that `item` is being uploaded, and returns its group's serial number. If the group is not
  // open, this opens it with `per_item`.
  uint64_t BeginUpload(const ItemInfo& item, ItemSize per_item, Time now);
  // Undoes BeginUpload, and forgets a group that is then left with nothing.
  void EndUpload(const std::string& name, uint64_t serial);
  // Adds `item` to its group, which it opens if necessary. Returns the group if it is then
  // complete.
  std::optional<QueueEntry> Add(QueueItem item, ItemSize per_item, Time now);

  // Removes an open group, and returns its items.
  QueueEntry Remove(const std::string& name);
  // Like Remove, but expects the items that the group lacks, for the last `remembered` such groups.
  // Otherwise they would begin a group, and mix with the next one that has their name.
  QueueEntry Drop(const Group& group, uint64_t remembered);
  // Returns whether `item` is one of those, and if so counts it as having come.
  bool TakeLate(const ItemInfo& item, Time now);
  // Keeps a group from expiring, if there is one of this name.
  void Touch(const std::string& name, Time now);
  // Removes the groups that have had no new item and no upload for `timeout`.
  std::vector<QueueEntry> RemoveIdle(Time now, Seconds timeout);

 private:
  // What is left of a group that Drop has removed.
  struct Dropped {
    uint64_t size;
    uint64_t lacking;
    Time last_active;
  };

  // Returns the item's group, which it opens if necessary, and marks as active at `now`.
  Group& Activate(const ItemInfo& item, ItemSize per_item, Time now);

  // The group that has been idle for longest comes first.
  absl::linked_hash_map<std::string, Group> groups_;
  absl::linked_hash_map<std::string, Dropped> dropped_;
  // The groups that have items, by the id of the first.
  absl::btree_map<uint64_t, const Group*> by_id_;
  uint64_t last_serial_ = 0;
  uint64_t items_ = 0;
  uint64_t places_ = 0;
  ItemSize reserved_;
};

}  // namespace gradwire::server
