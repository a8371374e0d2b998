#include "server/data/entry_index.h"

#include <algorithm>

namespace gradwire::server {
namespace {

// Returns the position in a set or a map that follows the key `after` on the way from `end`.
template <typename Tree>
auto Following(const Tree& tree, EntryIndex::End end, uint64_t after) {
  if (end == EntryIndex::End::kOldest) return tree.upper_bound(after);
  const auto bound = after == 0 ? tree.end() : tree.lower_bound(after);
  return bound == tree.begin() ? tree.end() : std::prev(bound);
}

}  // namespace

uint64_t EntryIndex::View::items() const {
  return matches_ != nullptr ? matches_->items : index_.items_;
}

const QueueEntry* EntryIndex::View::Next(End end, uint64_t after) const {
  if (matches_ == nullptr) {
    const auto found = Following(index_.entries_, end, after);
    return found == index_.entries_.end() ? nullptr : &found->second;
  }
  const auto found = Following(matches_->ids, end, after);
  return found == matches_->ids.end() ? nullptr : &index_.entries_.at(*found);
}

void EntryIndex::Matches::InsertIfPasses(const QueueEntry& entry) {
  if (!filter.Passes(entry)) return;
  ids.insert(ids.end(), entry.id());
  items += entry.items.size();
}

EntryIndex::View EntryIndex::Select(const FieldFilter& filter) {
  if (filter.empty()) return All();
  const auto found = std::ranges::find(filters_, filter, &Matches::filter);
  if (found != filters_.end()) {
    filters_.splice(filters_.begin(), filters_, found);
  } else {
    if (filters_.size() == kKeptFilters) filters_.pop_back();
    filters_.push_front({filter});
    for (const auto& [id, entry] : entries_) filters_.front().InsertIfPasses(entry);
  }
  return {*this, &filters_.front()};
}

const QueueEntry* EntryIndex::NextToDrop(QueueEntry::Seniority after) const {
  const auto found = ids_by_seniority_.upper_bound(after);
  return found == ids_by_seniority_.end() ? nullptr : &entries_.at(found->second);
}

void EntryIndex::Insert(QueueEntry entry) {
  for (Matches& matches : filters_) matches.InsertIfPasses(entry);
  items_ += entry.items.size();
  const uint64_t id = entry.id();
  ids_by_seniority_.try_emplace(ids_by_seniority_.end(), entry.seniority(), id);
  entries_.try_emplace(entries_.end(), id)->second = std::move(entry);
}

QueueEntry EntryIndex::Remove(uint64_t id) {
  const auto found = entries_.find(id);
  QueueEntry entry = std::move(found->second);
  entries_.erase(found);
  ids_by_seniority_.erase(entry.seniority());
  items_ -= entry.items.size();
  for (Matches& matches : filters_) matches.items -= matches.ids.erase(id) * entry.items.size();
  return entry;
}

}  // namespace gradwire::server
