#include "server/data/open_groups.h"

namespace gradwire::server {
namespace {

ItemSize RoomReservedBy(const OpenGroups::Group& group) {
  if (!group.has_vacancy()) return {};
  return group.per_item * (group.size - group.entry.items.size() - group.arriving);
}

}  // namespace

const OpenGroups::Group* OpenGroups::Find(const std::string& name) const {
  const auto found = groups_.find(name);
  return found == groups_.end() ? nullptr : &found->second;
}

const OpenGroups::Group* OpenGroups::Next(uint64_t after) const {
  const auto found = by_id_.upper_bound(after);
  return found == by_id_.end() ? nullptr : found->second;
}

uint64_t OpenGroups::BeginUpload(const ItemInfo& item, ItemSize per_item, Time now) {
  Group& group = Activate(item, per_item, now);
  reserved_ -= RoomReservedBy(group);
  ++group.arriving;
  reserved_ += RoomReservedBy(group);
  return group.serial;
}

void OpenGroups::EndUpload(const std::string& name, uint64_t serial) {
  const auto found = groups_.find(name);
  if (found == groups_.end() || found->second.serial != serial) return;
  Group& group = found->second;
  reserved_ -= RoomReservedBy(group);
  --group.arriving;
  reserved_ += RoomReservedBy(group);
  if (group.arriving == 0 && group.entry.items.empty()) Remove(name);
}

std::optional<QueueEntry> OpenGroups::Add(QueueItem item, ItemSize per_item, Time now) {
  Group& group = Activate(item.info, per_item, now);
  QueueEntry& entry = group.entry;
  if (entry.items.empty()) by_id_[item.info.id] = &group;
  reserved_ -= RoomReservedBy(group);
  entry.size += item.size;
  entry.items.push_back(std::move(item));
  reserved_ += RoomReservedBy(group);
  ++items_;
  if (entry.items.size() < group.size) return std::nullopt;
  return Remove(entry.items.front().info.group);
}

QueueEntry OpenGroups::Remove(const std::string& name) {
  const auto found = groups_.find(name);
  Group& group = found->second;
  if (!group.entry.items.empty()) by_id_.erase(group.entry.id());
  items_ -= group.entry.items.size();
  places_ -= group.size;
  reserved_ -= RoomReservedBy(group);
  QueueEntry entry = std::move(group.entry);
  groups_.erase(found);
  return entry;
}

QueueEntry OpenGroups::Drop(const Group& group, uint64_t remembered) {
  const std::string name = group.entry.items.front().info.group;
  dropped_[name] = {group.size, group.size - group.entry.items.size(), group.last_active};
  if (dropped_.size() > remembered) dropped_.pop_front();
  return Remove(name);
}

bool OpenGroups::TakeLate(const ItemInfo& item, Time now) {
  const auto found = dropped_.find(item.group);
  if (found == dropped_.end()) return false;
  Dropped& group = found->second;
  const bool late = group.size == item.group_size;
  group.last_active = now;
  if (!late || --group.lacking == 0) dropped_.erase(found);
  return late;
}

void OpenGroups::Touch(const std::string& name, Time now) {
  const auto found = groups_.find(name);
  if (found == groups_.end()) return;
  found->second.last_active = now;
  groups_.splice(groups_.end(), groups_, found);
}

std::vector<QueueEntry> OpenGroups::RemoveIdle(Time now, Seconds timeout) {
  for (auto next = dropped_.begin(); next != dropped_.end();) {
    const auto each = next++;
    if (now - each->second.last_active >= timeout) dropped_.erase(each);
  }
  std::vector<QueueEntry> removed;
  while (!groups_.empty() && now - groups_.front().second.last_active >= timeout) {
    auto& [name, group] = groups_.front();
    if (group.arriving > 0) {
      Touch(name, now);
    } else {
      removed.push_back(Remove(name));
    }
  }
  return removed;
}

OpenGroups::Group& OpenGroups::Activate(const ItemInfo& item, ItemSize per_item, Time now) {
  const auto [position, is_new] = groups_.try_emplace(item.group);
  Group& group = position->second;
  if (is_new) {
    group = {.serial = ++last_serial_, .size = item.group_size, .per_item = per_item};
    places_ += group.size;
    reserved_ += RoomReservedBy(group);
  } else {
    groups_.splice(groups_.end(), groups_, position);
  }
  group.last_active = now;
  return group;
}

}  // namespace gradwire::server
