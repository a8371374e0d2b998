#include "server/data/open_groups.h"

namespace gradwire::server {
namespace {

uint64_t BytesReservedBy(const OpenGroups::Group& group) {
  if (!group.has_vacancy()) return 0;
  return (group.size - group.entry.items.size() - group.arriving) * group.bytes_per_item;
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

uint64_t OpenGroups::BeginUpload(const ItemInfo& item, uint64_t bytes_per_item, Time now) {
  Group& group = Activate(item, bytes_per_item, now);
  reserved_bytes_ -= BytesReservedBy(group);
  ++group.arriving;
  reserved_bytes_ += BytesReservedBy(group);
  return group.serial;
}

void OpenGroups::EndUpload(const std::string& name, uint64_t serial) {
  const auto found = groups_.find(name);
  if (found == groups_.end() || found->second.serial != serial) return;
  Group& group = found->second;
  reserved_bytes_ -= BytesReservedBy(group);
  --group.arriving;
  reserved_bytes_ += BytesReservedBy(group);
  if (group.arriving == 0 && group.entry.items.empty()) Remove(name);
}

std::optional<QueueEntry> OpenGroups::Add(QueueItem item, uint64_t bytes_per_item, Time now) {
  Group& group = Activate(item.info, bytes_per_item, now);
  QueueEntry& entry = group.entry;
  if (entry.items.empty()) by_id_[item.info.id] = &group;
  reserved_bytes_ -= BytesReservedBy(group);
  entry.size += item.size;
  entry.items.push_back(std::move(item));
  reserved_bytes_ += BytesReservedBy(group);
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
  reserved_bytes_ -= BytesReservedBy(group);
  QueueEntry entry = std::move(group.entry);
  groups_.erase(found);
  return entry;
}

std::vector<QueueEntry> OpenGroups::RemoveIdle(Time now, Seconds timeout) {
  std::vector<QueueEntry> removed;
  while (!groups_.empty() && now - groups_.front().second.last_active >= timeout) {
    auto& [name, group] = groups_.front();
    if (group.arriving > 0) {
      group.last_active = now;
      groups_.splice(groups_.end(), groups_, groups_.begin());
    } else {
      removed.push_back(Remove(name));
    }
  }
  return removed;
}

OpenGroups::Group& OpenGroups::Activate(const ItemInfo& item, uint64_t bytes_per_item, Time now) {
  const auto [position, is_new] = groups_.try_emplace(item.group);
  Group& group = position->second;
  if (is_new) {
    group = {.serial = ++last_serial_, .size = item.group_size, .bytes_per_item = bytes_per_item};
    places_ += group.size;
    reserved_bytes_ += BytesReservedBy(group);
  } else {
    groups_.splice(groups_.end(), groups_, position);
  }
  group.last_active = now;
  return group;
}

}  // namespace gradwire::server
