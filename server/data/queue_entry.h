// Defines what a Queue stores: items, and the entries in which they are lent and dropped.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/table.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// The size of an item, or of some of its fields, in bytes.
struct ItemSize {
  // The tensor data alone, which counts against the queue's `max_bytes`.
  uint64_t tensors = 0;
  // All the memory that is occupied, which counts against --table-memory.
  uint64_t memory = 0;

  ItemSize& operator+=(ItemSize other) {
    tensors += other.tensors;
    memory += other.memory;
    return *this;
  }
  ItemSize& operator-=(ItemSize other) {
    tensors -= other.tensors;
    memory -= other.memory;
    return *this;
  }
  ItemSize operator*(uint64_t count) const { return {tensors * count, memory * count}; }
};

// Returns the size of an item. For a bundle that a stage adds to one, leave `item` empty.
ItemSize SizeOfItem(const Layout& layout, const ItemInfo& item = {});
// Allocates a bundle's tensors, all in one block of memory.
Bundle AllocateFields(std::shared_ptr<const Layout> layout, const BufferPool& pool);

struct QueueItem {
  // Adds the fields of `additions`, without copying their bytes. A field replaces an earlier one of
  // the same name, whose bytes stay in `size` because they share a block with other fields.
  void AddFields(std::span<const Bundle> additions);

  ItemInfo info;
  ItemSize size;
  // All of the item's fields.
  std::shared_ptr<SharedBundle> bundle;
  // The tensor bytes of each bundle that a stage has added. They are included in `size`.
  std::vector<uint64_t> addition_bytes;
};

// One item that is in no group, or the items of one group in the order of their ids.
struct QueueEntry {
  // Entries are ordered by this id. An entry has none until it has an item.
  uint64_t id() const { return items.front().info.id; }
  // A full queue drops entries in this order. Without `staged_before`, the oldest entries would be
  // those that a slow stage has just finished, and none might live to be drained.
  using Seniority = std::pair<uint64_t, uint64_t>;
  Seniority seniority() const {
    return {staged_before > 0 ? staged_before - 1 : id(), staged_before > 0 ? id() : 0};
  }
  // Returns whether every item has all of these fields.
  bool Has(std::span<const std::string> fields) const;
  // Returns whether an item was produced by a version before `oldest`, or by another model.
  bool IsStale(const Version& oldest) const;

  std::vector<QueueItem> items;
  // The sum of the items' sizes.
  ItemSize size;
  // The number of deliveries that ended with neither an acknowledgement nor a release.
  uint32_t failures = 0;
  bool set_aside = false;
  // The queue's next id when a stage last added fields, or 0.
  uint64_t staged_before = 0;
};

}  // namespace gradwire::server
