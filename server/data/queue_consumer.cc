#include "server/data/queue_consumer.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// Returns whether one more failed delivery would set the entry aside.
bool IsSuspect(const QueueEntry& entry) {
  return !entry.set_aside && entry.failures + 1 >= kMaxFailedDeliveries;
}

std::string NameOfEntry(const QueueEntry& entry) {
  const ItemInfo& first = entry.items.front().info;
  return first.group_size > 0 ? "group " + Quoted(first.group) : absl::StrCat("item ", first.id);
}

}  // namespace

QueueConsumer::~QueueConsumer() {
  if (settled()) return;
  absl::MutexLock lock(queue_.mutex_);
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (entries_[index].items.empty()) continue;
    QueueEntry entry = EndLoan(index);
    if (IsSuspect(entry)) {
      queue_.SetAside(entry, true);
      spdlog::warn("queue {}: {} has failed {} deliveries, and is set aside", queue_.name(),
                   NameOfEntry(entry), kMaxFailedDeliveries);
    }
    ++entry.failures;
    Return(std::move(entry));
  }
  queue_.charge_.Set(queue_.charge_.bytes() - pending_memory_);
  queue_.changed().Raise();
}

absl::StatusOr<bool> QueueConsumer::Borrow(bool take_any) {
  using End = EntryIndex::End;
  const End end = filter_.newest_first ? End::kNewest : End::kOldest;
  const uint64_t least = take_any ? 0 : filter_.min_items;
  const uint64_t most = filter_.max_items > 0 ? filter_.max_items : UINT64_MAX;
  absl::MutexLock lock(queue_.mutex_);
  GW_RETURN_IF_ERROR(queue_.StatusLocked());
  EntryIndex& index = filter_.set_aside ? queue_.aside_ : queue_.available_;
  const EntryIndex::View view = index.Select(filter_.fields);
  if (filter_.not_older_than && !filter_.set_aside) {
    // Stale items gather at the old end, where a drain from the new end might never get to them.
    DropStale(view, End::kOldest, 1);
    // A waiting Drain runs this after every Put. To save time, scan further only when stale items
    // could be lent, or when they may be keeping fresh items out of a full queue.
    const QueueEntry* newest = view.Next(End::kNewest);
    const Queue::Demand next_put{.places = newest != nullptr ? newest->items.size() : 1};
    if (view.items() >= least || !queue_.waiting_producers_.empty() ||
        !queue_.CheckRoom(next_put).ok()) {
      DropStale(view, end, most);
    }
  }
  if (view.items() < least) return false;

  while (const QueueEntry* next = view.Next(end)) {
    if (!entries_.empty()) {
      if (items_.size() + next->items.size() > most) break;
      // Lend a suspect entry with as few others as `min_items` allows. If it makes the consumer
      // fail again, healthy entries are then not charged with that failure.
      if (items_.size() >= least && (IsSuspect(entries_.front()) || IsSuspect(*next))) break;
    }
    QueueEntry& entry = entries_.emplace_back(index.Remove(next->id()));
    for (size_t position = 0; position < entry.items.size(); ++position) {
      ItemInfo& info = entry.items[position].info;
      ++info.deliveries;
      items_.push_back({info.id, entries_.size() - 1, position});
    }
    if (entry.set_aside) continue;
    queue_.held_bytes_ += entry.size.tensors;
    if (is_stage()) queue_.kept_places_ += entry.items.size();
  }
  progress_.resize(entries_.size());
  if (!std::ranges::is_sorted(items_, {}, &LentItem::id))
    std::ranges::sort(items_, {}, &LentItem::id);
  queue_.info_.lent += items_.size();
  queue_.info_.set_aside = queue_.aside_.items();
  if (!entries_.empty()) queue_.changed().Raise();
  return true;
}

absl::Status QueueConsumer::AdmitFields(uint64_t id, const Layout& layout, size_t max_fields) {
  if (!is_stage()) {
    return Error(Reason::kInvalidRequest,
                 "only a stage can add fields: name them in the drain's `lacking`");
  }
  const LentItem* item = Find(id);
  if (item == nullptr || item->settled) {
    return Error(Reason::kInvalidRequest, "item ", id,
                 " is not lent on this call: add its fields before you acknowledge or release it");
  }
  const size_t fields = entries_[item->entry].items[item->position].bundle->layout().size();
  if (fields + item->added_fields + layout.size() > max_fields) {
    return Error(Reason::kLimitExceeded, "item ", id, " would have more than ", max_fields,
                 " fields: raise the server's --max-tensors");
  }
  const uint64_t memory = SizeOfItem(layout).memory;
  if (memory > queue_.memory_.limit()) {
    return Error(Reason::kTooLarge, "fields of ", FormatBytes(memory), " can never fit queue ",
                 Quoted(queue_.name()), ": send less, or raise the server's --table-memory of ",
                 FormatBytes(queue_.memory_.limit()));
  }
  absl::MutexLock lock(queue_.mutex_);
  GW_RETURN_IF_ERROR(queue_.CheckWritable());
  // `max_bytes` does not apply, because the items may be unable to leave until they have the
  // fields.
  const auto shortage = queue_.charge_.SetWithHeadroom(queue_.charge_.bytes() + memory);
  if (shortage == TableMemory::Shortage::kShare && entries_.size() > 1) {
    return Error(Reason::kTableFull, "queue ", Quoted(queue_.name()),
                 " has no room for the fields of all ", items_.size(),
                 " items: take fewer with max_items, or raise the server's --table-memory");
  }
  GW_RETURN_IF_ERROR(queue_.Refusal(shortage));
  pending_memory_ += memory;
  return absl::OkStatus();
}

void QueueConsumer::AddFields(uint64_t id, Bundle fields) {
  LentItem& item = *Find(id);
  item.added_fields += fields.layout->size();
  item.additions.push_back(std::move(fields));
}

absl::Status QueueConsumer::Settle(std::span<const uint64_t> acknowledged,
                                   std::span<const uint64_t> released) {
  if (acknowledged.empty() && released.empty()) return absl::OkStatus();
  for (const std::span<const uint64_t> ids : {acknowledged, released}) {
    for (const uint64_t id : ids) {
      if (Find(id) != nullptr) continue;
      return Error(Reason::kInvalidRequest, "item ", id,
                   " was not lent on this call: acknowledge items on the call that brought them");
    }
  }
  absl::Status result;
  absl::MutexLock lock(queue_.mutex_);
  for (const uint64_t id : acknowledged) {
    LentItem& item = *Find(id);
    if (item.settled) continue;
    const absl::Status added = CheckAdded(item);
    if (added.ok()) SettleItem(item, /*release=*/false);
    result.Update(added);
  }
  for (const uint64_t id : released) {
    if (LentItem& item = *Find(id); !item.settled) SettleItem(item, /*release=*/true);
  }
  queue_.changed().Raise();
  return result;
}

QueueConsumer::LentItem* QueueConsumer::Find(uint64_t id) {
  const auto found = std::ranges::lower_bound(items_, id, {}, &LentItem::id);
  return found != items_.end() && found->id == id ? &*found : nullptr;
}

absl::Status QueueConsumer::CheckAdded(const LentItem& item) const {
  for (const std::string& name : filter_.fields.lacking) {
    const auto has_it = [&](const Bundle& bundle) { return bundle.layout->Find(name).has_value(); };
    if (has_it(entries_[item.entry].items[item.position].bundle->contents()) ||
        std::ranges::any_of(item.additions, has_it)) {
      continue;
    }
    return Error(Reason::kInvalidRequest, "item ", item.id, " still lacks the field ", Quoted(name),
                 ": add that before you acknowledge the item, or release the item");
  }
  return absl::OkStatus();
}

void QueueConsumer::DropStale(const EntryIndex::View& view, EntryIndex::End end, uint64_t enough) {
  if (!filter_.not_older_than) return;
  const Version& oldest = *filter_.not_older_than;
  const uint64_t before = queue_.info_.dropped;
  for (uint64_t fresh = 0, last = 0; fresh < enough;) {
    const QueueEntry* entry = view.Next(end, last);
    if (entry == nullptr) break;
    last = entry->id();
    if (entry->IsStale(oldest)) {
      queue_.Forget(queue_.available_.Remove(last), Queue::Departure::kStale);
    } else {
      fresh += entry->items.size();
    }
  }
  if (queue_.info_.dropped > before) queue_.changed().Raise();
}

void QueueConsumer::SettleItem(LentItem& item, bool release) {
  item.settled = true;
  Progress& progress = progress_[item.entry];
  progress.released |= release;
  if (++progress.settled_items < entries_[item.entry].items.size()) return;
  QueueEntry entry = EndLoan(item.entry);
  if (progress.released) {
    DiscardFields(entry);
    Return(std::move(entry));
  } else if (is_stage()) {
    CommitFields(entry);
    Return(std::move(entry));
  } else {
    queue_.Forget(entry, Queue::Departure::kRemoved);
  }
}

QueueEntry QueueConsumer::EndLoan(size_t index) {
  QueueEntry entry = std::exchange(entries_[index], {});
  ++settled_entries_;
  queue_.info_.lent -= entry.items.size();
  queue_.held_bytes_ -= entry.size.tensors;
  if (is_stage() && !entry.set_aside) queue_.kept_places_ -= entry.items.size();
  return entry;
}

void QueueConsumer::CommitFields(QueueEntry& entry) {
  const ItemSize before = std::exchange(entry.size, {});
  std::vector<Journal::Addition> records;
  for (QueueItem& item : entry.items) {
    const std::vector<Bundle> additions = std::exchange(Find(item.info.id)->additions, {});
    for (size_t i = 0; i < additions.size() && queue_.journal_ != nullptr; ++i)
      records.push_back({item.info.id, item.addition_bytes.size() + i, additions[i]});
    item.AddFields(additions);
    item.info.deliveries = 0;
    entry.size += item.size;
  }
  pending_memory_ -= entry.size.memory - before.memory;
  queue_.info_.size_bytes += entry.size.tensors - before.tensors;
  if (queue_.journal_ != nullptr) queue_.journal_->AddFields(queue_.name(), std::move(records));
  // The failures were this stage's, and say nothing about the next consumer.
  entry.failures = 0;
  entry.staged_before = queue_.next_id();
  queue_.SetAside(entry, false);
}

void QueueConsumer::DiscardFields(const QueueEntry& entry) {
  if (pending_memory_ == 0) return;
  uint64_t memory = 0;
  for (const QueueItem& item : entry.items) {
    for (const Bundle& addition : std::exchange(Find(item.info.id)->additions, {}))
      memory += SizeOfItem(*addition.layout).memory;
  }
  pending_memory_ -= memory;
  queue_.charge_.Set(queue_.charge_.bytes() - memory);
}

void QueueConsumer::Return(QueueEntry entry) {
  if (entry.set_aside) queue_.held_bytes_ += entry.size.tensors;
  queue_.Shelve(std::move(entry));
}

}  // namespace gradwire::server
