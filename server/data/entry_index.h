// Defines EntryIndex, which holds the entries of a Queue that can be lent, and finds those that
// have or lack given fields.
#pragma once

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "server/data/queue_entry.h"

namespace gradwire::server {

// Says which fields an entry must have, and which it must not have all of. The names are sorted.
struct FieldFilter {
  bool empty() const { return having.empty() && lacking.empty(); }
  bool Passes(const QueueEntry& entry) const {
    return entry.Has(having) && (lacking.empty() || !entry.Has(lacking));
  }
  bool operator==(const FieldFilter&) const = default;

  std::vector<std::string> having;
  std::vector<std::string> lacking;
};

// Entries in the order of their ids, so that one that was lent regains its position.
//
// The first use of a filter reads every entry. From then on, the index keeps the ids that pass it
// up to date, so that no drain steps over the entries that it does not want. Not thread-safe.
class EntryIndex {
  struct Matches;

 public:
  // The number of filters that are kept up to date. The one that was used longest ago makes way.
  static constexpr size_t kKeptFilters = 16;

  enum class End : uint8_t { kOldest, kNewest };

  // The entries that pass one filter. It follows Insert and Remove, and is valid until the next
  // call to Select.
  class View {
   public:
    // Returns the number of items in these entries.
    uint64_t items() const;
    // Returns the entry that follows `after` on the way from `end`, or null. If `after` is 0,
    // returns the entry at that end. The result is valid until the index changes.
    const QueueEntry* Next(End end, uint64_t after = 0) const;

   private:
    friend class EntryIndex;

    View(const EntryIndex& index, const Matches* matches) : index_(index), matches_(matches) {}

    const EntryIndex& index_;
    // Null if every entry passes.
    const Matches* matches_;
  };

  // Returns the number of items in all entries.
  uint64_t items() const { return items_; }
  bool contains(uint64_t id) const { return entries_.contains(id); }
  View All() const { return {*this, nullptr}; }
  View Select(const FieldFilter& filter);
  // Returns the entry that is to be dropped next after `after`, or null.
  const QueueEntry* NextToDrop(QueueEntry::Seniority after) const;

  void Insert(QueueEntry entry);
  // The entry must be in the index.
  QueueEntry Remove(uint64_t id);

 private:
  struct Matches {
    void InsertIfPasses(const QueueEntry& entry);

    FieldFilter filter;
    absl::btree_set<uint64_t> ids;
    uint64_t items = 0;
  };

  absl::btree_map<uint64_t, QueueEntry> entries_;
  absl::btree_map<QueueEntry::Seniority, uint64_t> ids_by_seniority_;
  uint64_t items_ = 0;
  // The most recently used comes first.
  std::list<Matches> filters_;
};

}  // namespace gradwire::server
