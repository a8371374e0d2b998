#include "server/reduce/reducers.h"

#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "gradwire/error.h"

namespace gradwire::server {

Reducers::Reducers(Environment& environment, Limits limits)
    : environment_(environment), limits_(limits) {}

std::shared_ptr<Trainer> Reducers::TrainerOf(const std::shared_ptr<Model>& model) {
  absl::MutexLock lock(mutex_);
  std::shared_ptr<Trainer>& trainer = trainers_[model.get()];
  if (trainer) return trainer;
  trainer =
      std::make_shared<Trainer>(environment_, model, RosterOf(model->name()), limits_.tensors);
  trainer->WatchRoster();
  return trainer;
}

absl::StatusOr<std::shared_ptr<Roster>> Reducers::RosterOfModel(const std::string& name) {
  GW_RETURN_IF_ERROR(CheckShardableName("model", name));
  absl::MutexLock lock(mutex_);
  return RosterOf(name);
}

absl::Status Reducers::CheckNotEvicted(const std::string& model, const std::string& worker) const {
  absl::ReleasableMutexLock lock(mutex_);
  const auto found = rosters_.find(model);
  const std::shared_ptr<Roster> roster = found == rosters_.end() ? nullptr : found->second.lock();
  lock.Release();
  return roster && roster->IsEvicted(worker) ? WorkerEvicted(model, worker) : absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Group>> Reducers::FindGroup(const std::string& name) {
  GW_RETURN_IF_ERROR(CheckShardableName("group", name));
  absl::MutexLock lock(mutex_);
  if (const auto sibling = FindSibling(groups_, name); sibling != groups_.end()) {
    if (sibling->second.group->in_use()) return WrongShard("group", sibling->first, name);
    groups_.erase(sibling);
  }
  if (groups_.size() >= limits_.groups && !groups_.contains(name)) {
    auto oldest = groups_.end();
    for (auto entry = groups_.begin(); entry != groups_.end(); ++entry) {
      if (entry->second.group->in_use()) continue;
      if (oldest == groups_.end() || entry->second.last_use < oldest->second.last_use)
        oldest = entry;
    }
    if (oldest == groups_.end()) {
      return Error(Reason::kLimitExceeded, "the server has ", groups_.size(),
                   " groups in use: use tags within one group, or raise its --max-groups");
    }
    groups_.erase(oldest);
  }
  GroupEntry& entry = groups_[name];
  if (!entry.group) {
    entry.group = std::make_shared<Group>(environment_, name, limits_.tensors);
    entry.group->WatchRoster();
  }
  entry.last_use = ++uses_;
  return entry.group->Use();
}

std::shared_ptr<Group> Reducers::PeekGroup(const std::string& name) const {
  absl::MutexLock lock(mutex_);
  const auto found = groups_.find(name);
  return found == groups_.end() ? nullptr : found->second.group;
}

std::vector<std::shared_ptr<Group>> Reducers::groups() const {
  absl::MutexLock lock(mutex_);
  std::vector<std::shared_ptr<Group>> groups;
  groups.reserve(groups_.size());
  for (const auto& [name, entry] : groups_) groups.push_back(entry.group);
  return groups;
}

void Reducers::Review() {
  environment_.ticks.Raise();
  std::vector<std::shared_ptr<Trainer>> trainers;
  {
    absl::MutexLock lock(mutex_);
    absl::erase_if(trainers_, [&](const auto& entry) {
      const bool gone = !entry.first->current();
      // Copying a deleted model's trainer too ensures that it is destroyed outside the lock.
      if (gone || entry.second->is_active()) trainers.push_back(entry.second);
      return gone;
    });
    absl::erase_if(rosters_, [](const auto& entry) { return entry.second.expired(); });
  }
  for (const std::shared_ptr<Trainer>& trainer : trainers) trainer->Review();
  for (const std::shared_ptr<Group>& group : groups()) group->Review();
}

std::shared_ptr<Roster> Reducers::RosterOf(const std::string& model) {
  std::shared_ptr<Roster> roster = rosters_[model].lock();
  if (!roster)
    rosters_[model] = roster = std::make_shared<Roster>(environment_.memory, environment_.now);
  return roster;
}

}  // namespace gradwire::server
