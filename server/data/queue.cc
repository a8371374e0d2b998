#include "server/data/queue.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/data/queue_producer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

bool Queue::HasRoom(uint64_t size_bytes, uint64_t group_size) {
  const Demand demand{.size = {size_bytes, size_bytes},
                      .places = std::max<uint64_t>(group_size, 1)};
  const uint64_t overhead = SizeOfItem({}).memory;
  absl::ReaderMutexLock lock(mutex_);
  if (!waiting_producers_.empty() || !CheckRoom(demand).ok()) return false;
  if (size_bytes > max_bytes() / demand.places) return false;
  const uint64_t taken = memory_.used() + open_groups_.reserved().memory;
  const uint64_t free = memory_.limit() - std::min(taken, memory_.limit());
  return drops_oldest() || size_bytes + overhead <= free / demand.places;
}

void Queue::Tick() {
  const Seconds timeout = std::get<QueueSettings>(settings().kind).group_timeout;
  std::vector<QueueEntry> expired;
  {
    absl::MutexLock lock(mutex_);
    // A group whose next item is waiting for a drain to make room is not idle.
    for (const QueueProducer* producer : waiting_producers_)
      if (!HasNothingToDrain()) open_groups_.Touch(producer->group(), now_().steady);
    expired = open_groups_.RemoveIdle(now_().steady, timeout);
    for (const QueueEntry& entry : expired) Forget(entry, Departure::kExpired);
  }
  if (expired.empty()) return;
  changed().Raise();
  const std::vector<QueueItem>& items = expired.front().items;
  spdlog::warn(
      "queue {}: group {} has expired with {} of its {} items{}", name(),
      Quoted(items.front().info.group), items.size(), items.front().info.group_size,
      expired.size() > 1 ? absl::StrCat(", and so have ", expired.size() - 1, " more") : "");
}

absl::Status Queue::Restore(const PutRecord& record) {
  const auto copy_of = [&](const Bundle& saved) {
    Bundle copy = Allocate(saved.layout);
    for (size_t i = 0; i < saved.tensors.size(); ++i)
      std::copy_n(saved.tensors[i].get(), (*saved.layout)[i].plain_bytes(), copy.tensors[i].get());
    return copy;
  };
  QueueItem item{record.item, SizeOfItem(*record.tensors.layout, record.item),
                 SharedBundle::Finished(copy_of(record.tensors))};
  std::vector<Bundle> additions;
  std::ranges::transform(record.additions, std::back_inserter(additions), copy_of);
  item.AddFields(additions);

  absl::MutexLock lock(mutex_);
  // Stages may have used the headroom, and whatever the server has held must fit again.
  if (charge_.SetWithHeadroom(charge_.bytes() + item.size.memory) != TableMemory::Shortage::kNone) {
    return Error(Reason::kMemoryFull,
                 "its items do not fit: raise --table-memory or --memory-limit");
  }
  // The journal erases a group whole, so the items that remain form the same groups again.
  Store(std::move(item));
  return absl::OkStatus();
}

void Queue::RestoreAside(uint64_t id) {
  absl::MutexLock lock(mutex_);
  if (!available_.contains(id)) return;
  QueueEntry entry = available_.Remove(id);
  entry.set_aside = true;
  held_bytes_ += entry.size.tensors;
  Shelve(std::move(entry));
}

ItemSize Queue::RoomPerLaterItem(ItemSize first, uint64_t group_size) const {
  if (group_size <= 1 || drops_oldest()) return {};
  // The others may be smaller than the first, so an empty queue must admit the group in any case.
  const auto within = [&](uint64_t bytes, uint64_t limit) {
    return std::min(bytes, (limit - std::min(bytes, limit)) / (group_size - 1));
  };
  return {within(first.tensors, max_bytes()), within(first.memory, memory_.limit())};
}

void Queue::Clear() {
  for (EntryIndex* index : {&available_, &aside_}) {
    while (const QueueEntry* entry = index->All().Next(EntryIndex::End::kOldest))
      Forget(index->Remove(entry->id()), Departure::kOverflow);
  }
  while (const OpenGroups::Group* group = open_groups_.Next(0))
    Forget(open_groups_.Remove(group->entry.items.front().info.group), Departure::kOverflow);
}

absl::Status Queue::CheckRoom(const Demand& demand) const {
  GW_RETURN_IF_ERROR(StatusLocked());
  const uint64_t capacity = settings().capacity;
  if (demand.places > capacity) {
    return Error(Reason::kTooLarge, "a group of ", demand.places, " items can never fit queue ",
                 Quoted(name()), ": use smaller groups, or raise its capacity of ", capacity);
  }
  ItemSize whole = demand.size;
  whole += demand.group;
  if (whole.tensors > max_bytes() || whole.memory > memory_.limit()) {
    const bool own = whole.tensors > max_bytes();
    return Error(Reason::kTooLarge, demand.group.memory > 0 ? "a group of " : "an item of ",
                 FormatBytes(own ? whole.tensors : whole.memory), " can never fit queue ",
                 Quoted(name()), ": send less, or raise ",
                 own ? "its max_bytes of " : "the server's --table-memory of ",
                 FormatBytes(own ? max_bytes() : memory_.limit()));
  }

  if (demand.places == 0 && !drops_oldest() && HasNothingToDrain()) return absl::OkStatus();

  bool has_place = true;
  uint64_t needed = demand.size.tensors;
  uint64_t taken =
      drops_oldest() ? held_bytes_ + demand.group.tensors : info_.size_bytes + arriving_bytes_;
  if (!drops_oldest() && demand.places > 0) {
    has_place =
        available_.items() + kept_places_ + open_groups_.places() + demand.places <= capacity;
    needed += (demand.places - 1) * RoomPerLaterItem(demand.size, demand.places).tensors;
    taken += open_groups_.reserved().tensors;
  }
  if (has_place && needed <= max_bytes() - std::min(taken, max_bytes())) return absl::OkStatus();
  const uint64_t awaited = drops_oldest() ? 0 : open_groups_.places() - open_groups_.items();
  return Error(
      Reason::kTableFull, "queue ", Quoted(name()), " is full, with ", info_.size, " items of ",
      FormatBytes(info_.size_bytes + arriving_bytes_),
      awaited > 0
          ? absl::StrCat(" and room for ", awaited, " that incomplete groups lack: complete them, ")
          : ": ",
      "drain it, wait longer, or create it with more ", has_place ? "max_bytes" : "capacity");
}

absl::Status Queue::Refusal(TableMemory::Shortage shortage) const {
  if (shortage == TableMemory::Shortage::kNone) return absl::OkStatus();
  if (shortage == TableMemory::Shortage::kServer) {
    return Error(Reason::kMemoryFull, "models and transfers leave no memory for queue ",
                 Quoted(name()), ": delete a model, or raise the server's --memory-limit");
  }
  return Error(Reason::kTableFull, "queue ", Quoted(name()), " has no room within the ",
               FormatBytes(memory_.limit()),
               " that tables share: drain it, wait longer, or raise the server's --table-memory");
}

void Queue::Store(QueueItem item) {
  ++info_.size;
  info_.size_bytes += item.size.tensors;
  if (item.info.group_size == 0) {
    QueueEntry entry{.size = item.size};
    entry.items.push_back(std::move(item));
    available_.Insert(std::move(entry));
    return;
  }
  const ItemSize per_item = RoomPerLaterItem(item.size, item.info.group_size);
  if (auto complete = open_groups_.Add(std::move(item), per_item, now_().steady))
    available_.Insert(*std::move(complete));
  info_.incomplete = open_groups_.items();
}

void Queue::Shelve(QueueEntry entry) {
  EntryIndex& index = entry.set_aside ? aside_ : available_;
  index.Insert(std::move(entry));
  if (!StatusLocked().ok()) Clear();
  info_.set_aside = aside_.items();
}

void Queue::SetAside(QueueEntry& entry, bool aside) {
  if (std::exchange(entry.set_aside, aside) != aside && journal_ != nullptr)
    journal_->MarkAside(name(), entry.id(), aside);
}

void Queue::Deduct(const QueueEntry& entry, Departure why) {
  const uint64_t count = entry.items.size();
  (why == Departure::kRemoved ? info_.removed : info_.dropped) += count;
  if (why == Departure::kStale) info_.dropped_stale += count;
  if (why == Departure::kExpired) info_.dropped_expired += count;
  info_.size -= count;
  info_.size_bytes -= entry.size.tensors;
  info_.incomplete = open_groups_.items();
}

void Queue::Erase(const QueueEntry& entry) {
  if (journal_ == nullptr) return;
  std::vector<Journal::Erasure> records;
  records.reserve(entry.items.size());
  for (const QueueItem& item : entry.items) {
    uint64_t put_bytes = item.size.tensors;
    for (const uint64_t bytes : item.addition_bytes) put_bytes -= bytes;
    records.push_back({item.info.id, put_bytes, item.addition_bytes});
  }
  journal_->Erase(name(), std::move(records),
                  {info_.removed, info_.dropped_stale, info_.dropped_expired});
  if (entry.set_aside) journal_->MarkAside(name(), entry.id(), false);
}

void Queue::Forget(const QueueEntry& entry, Departure why) {
  Deduct(entry, why);
  Erase(entry);
  charge_.Set(charge_.bytes() - entry.size.memory);
}

}  // namespace gradwire::server
