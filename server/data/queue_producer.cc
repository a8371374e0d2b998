#include "server/data/queue_producer.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {

QueueProducer::~QueueProducer() {
  if (!waiting_position_ && !admitted_) return;
  absl::MutexLock lock(queue_.mutex_);
  if (waiting_position_) queue_.waiting_producers_.erase(*waiting_position_);
  if (admitted_) {
    EndUpload();
    if (!queue_.drops_oldest()) queue_.charge_.Set(queue_.charge_.bytes() - size_.memory);
  }
  queue_.changed().Raise();
}

absl::Status QueueProducer::Admit() {
  absl::MutexLock lock(queue_.mutex_);
  GW_ASSIGN_OR_RETURN(const OpenGroups::Group* const group, FindGroup());
  const Queue::Demand demand = DemandWith(group);
  const bool has_place = demand.places == 0;
  std::list<QueueProducer*>& waiting = queue_.waiting_producers_;
  absl::Status status = queue_.CheckRoom(demand);
  if (status.ok() && !has_place && !waiting.empty() && waiting.front() != this) {
    status = Error(Reason::kTableFull, "queue ", Quoted(queue_.name()),
                   " has other producers waiting for room: drain it, or wait longer");
  }
  if (status.ok() && !queue_.drops_oldest()) status = queue_.Refusal(Charge(demand));
  if (!status.ok()) {
    if (!waiting_position_) waiting_position_ = waiting.insert(waiting.end(), this);
    // Bytes that become free go to a group that has begun, and not to a new one.
    if (has_place) waiting.splice(waiting.begin(), waiting, *waiting_position_);
    return status;
  }
  if (waiting_position_) {
    waiting.erase(*waiting_position_);
    waiting_position_.reset();
    queue_.changed().Raise();
  }
  admitted_ = true;
  queue_.arriving_bytes_ += size_.tensors;
  if (item_.group_size > 0 && !queue_.drops_oldest() && (group == nullptr || has_place)) {
    group_serial_ = queue_.open_groups_.BeginUpload(
        item_, queue_.RoomPerLaterItem(size_, item_.group_size), queue_.now_().steady);
  } else {
    places_ = demand.places;
    queue_.kept_places_ += places_;
  }
  return absl::OkStatus();
}

absl::StatusOr<PutResult> QueueProducer::Add(const RequestId& request, Bundle tensors) {
  QueueItem item{item_, size_, SharedBundle::Finished(std::move(tensors))};
  absl::MutexLock lock(queue_.mutex_);
  GW_RETURN_IF_ERROR(queue_.StatusLocked());
  GW_ASSIGN_OR_RETURN(std::optional<PutResult> first, queue_.RepeatedLocked(request));
  if (first) return *std::move(first);
  GW_RETURN_IF_ERROR(queue_.CheckWritable());
  GW_ASSIGN_OR_RETURN(const OpenGroups::Group* const group, FindGroup());
  const bool late = queue_.open_groups_.TakeLate(item_, queue_.now_().steady);
  std::vector<QueueEntry> dropped;
  if (queue_.drops_oldest() && !late) {
    GW_ASSIGN_OR_RETURN(dropped, DropToFit(group));
  }
  item.info.id = queue_.next_id();
  PutRecord record;
  if (queue_.journal_ != nullptr) record = {item.info.id, item.bundle->contents(), item.info};
  if (late) {
    ++queue_.info_.dropped;
    dropped.emplace_back().items.push_back(std::move(item));
  } else {
    queue_.Store(std::move(item));
  }
  EndUpload();
  PutResult result = queue_.NoteAdded(request, 1, std::move(record));
  // Erase the dropped items only after journaling the new one. In the other order, a crash could
  // lose both the dropped items and the item that displaced them.
  for (const QueueEntry& each : dropped) queue_.Erase(each);
  return result;
}

absl::StatusOr<const OpenGroups::Group*> QueueProducer::FindGroup() const {
  if (item_.group_size == 0) return nullptr;
  const OpenGroups::Group* group = queue_.open_groups_.Find(item_.group);
  if (group == nullptr || group->size == item_.group_size) return group;
  return Error(Reason::kInvalidRequest, "group ", Quoted(item_.group), " was begun with size ",
               group->size, ", not ", item_.group_size,
               ": give all its items the same group_size, or use another name");
}

Queue::Demand QueueProducer::DemandWith(const OpenGroups::Group* group) const {
  // If uploads have taken the group's last places, this Put either repeats one of them or begins
  // the next group of that name. Only Add can tell, so it asks for the room of a new group.
  if (group != nullptr && group->has_vacancy()) return {size_, 0, group->entry.size};
  return {size_, std::max<uint64_t>(item_.group_size, 1)};
}

TableMemory::Shortage QueueProducer::Charge(const Queue::Demand& demand) {
  TableMemory::Charge& charge = queue_.charge_;
  const uint64_t bytes = charge.bytes() + size_.memory;
  if (demand.places == 0)
    return queue_.HasNothingToDrain() ? charge.SetWithHeadroom(bytes) : charge.Set(bytes);
  ItemSize spare = queue_.open_groups_.reserved();
  // The only open group keeps no memory free for its later items, because those can wait for a
  // drain or use the headroom.
  if (queue_.open_groups_.places() > 0)
    spare += queue_.RoomPerLaterItem(size_, demand.places) * (demand.places - 1);
  return charge.Set(bytes, spare.memory);
}

void QueueProducer::EndUpload() {
  admitted_ = false;
  queue_.arriving_bytes_ -= size_.tensors;
  queue_.kept_places_ -= places_;
  if (group_serial_ != 0) queue_.open_groups_.EndUpload(item_.group, group_serial_);
}

absl::StatusOr<std::vector<QueueEntry>> QueueProducer::DropToFit(const OpenGroups::Group* group) {
  EntryIndex& available = queue_.available_;
  OpenGroups& open_groups = queue_.open_groups_;
  ItemSize after{queue_.info_.size_bytes + size_.tensors, queue_.charge_.bytes() + size_.memory};
  uint64_t kept = available.items() + open_groups.items();
  // Nothing is dropped until it is certain that the new item will then fit. Each victim is given by
  // its id, and by its group if that is incomplete.
  std::vector<std::pair<uint64_t, const OpenGroups::Group*>> victims;
  QueueEntry::Seniority last;
  while (true) {
    auto shortage = TableMemory::Shortage::kNone;
    if (kept < queue_.settings().capacity && after.tensors <= queue_.max_bytes()) {
      shortage = queue_.charge_.Set(after.memory);
      if (shortage == TableMemory::Shortage::kNone) break;
      if (shortage == TableMemory::Shortage::kServer) return queue_.Refusal(shortage);
    }
    const QueueEntry* oldest = available.NextToDrop(last);
    const OpenGroups::Group* open = open_groups.Next(last.first);
    if (open != nullptr && open == group) open = open_groups.Next(open->entry.id());
    if (open != nullptr && oldest != nullptr && oldest->seniority() < open->entry.seniority())
      open = nullptr;
    if (open != nullptr) oldest = &open->entry;
    if (oldest == nullptr) {
      GW_RETURN_IF_ERROR(queue_.CheckRoom(DemandWith(group)));
      return queue_.Refusal(TableMemory::Shortage::kShare);
    }
    victims.emplace_back(oldest->id(), open);
    last = oldest->seniority();
    kept -= oldest->items.size();
    after = {after.tensors - oldest->size.tensors, after.memory - oldest->size.memory};
  }
  std::vector<QueueEntry> dropped;
  dropped.reserve(victims.size());
  for (const auto& [id, open] : victims) {
    dropped.push_back(open != nullptr ? open_groups.Drop(*open, queue_.settings().capacity)
                                      : available.Remove(id));
    queue_.Deduct(dropped.back(), Queue::Departure::kOverflow);
  }
  return dropped;
}

}  // namespace gradwire::server
