#include "server/reduce/round/roster.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {

std::vector<std::string> NamesOf(const Members& members) {
  std::vector<std::string> names;
  names.reserve(members.size());
  for (const auto& [name, join] : members) names.push_back(name);
  return names;
}

absl::Status WorkerEvicted(std::string_view model, std::string_view worker) {
  return Error(Reason::kEvicted, "worker ", Quoted(worker), " has been evicted from model ",
               Quoted(WholeName(model)),
               ": its owner can let it in again with `gradwire evict --undo`");
}

absl::StatusOr<uint64_t> Roster::Join(const std::string& worker, bool training) {
  GW_RETURN_IF_ERROR(CheckName("worker", worker));
  uint64_t join = 0;
  {
    absl::MutexLock lock(mutex_);
    if (members_->size() >= kMaxWorkers && !members_->contains(worker)) {
      return Error(Reason::kLimitExceeded, "there are ", kMaxWorkers,
                   " members already, which is the most that a round can hold: stop one first");
    }
    auto members = std::make_shared<Members>(*members_);
    join = (*members)[worker] = ++joins_;
    training_.erase(worker);
    if (training) training_.insert(worker);
    members_ = std::move(members);
    events_.Add({{.worker = worker, .kind = WorkerEventKind::kJoined}});
  }
  changed_.Raise();
  return join;
}

void Roster::Leave(const std::string& worker, uint64_t join) {
  {
    absl::MutexLock lock(mutex_);
    if (JoinOf(*members_, worker) != join) return;
    auto members = std::make_shared<Members>(*members_);
    members->erase(worker);
    training_.erase(worker);
    members_ = std::move(members);
    events_.Add({{.worker = worker, .kind = WorkerEventKind::kLeft}});
  }
  changed_.Raise();
}

uint64_t Roster::AddRank(const std::string& team, uint32_t rank) {
  uint64_t call = 0;
  {
    absl::MutexLock lock(mutex_);
    call = teams_[team][rank] = ++joins_;
  }
  changed_.Raise();
  return call;
}

void Roster::RemoveRank(const std::string& team, uint32_t rank, uint64_t call) {
  {
    absl::MutexLock lock(mutex_);
    const auto ranks = teams_.find(team);
    if (ranks == teams_.end()) return;
    const auto found = ranks->second.find(rank);
    if (found != ranks->second.end() && found->second == call) ranks->second.erase(found);
    if (ranks->second.empty()) teams_.erase(ranks);
  }
  changed_.Raise();
}

size_t Roster::CountRanks(const std::string& team, uint32_t rank, uint64_t call) const {
  absl::MutexLock lock(mutex_);
  const auto ranks = teams_.find(team);
  if (ranks == teams_.end()) return 0;
  const auto found = ranks->second.find(rank);
  return found != ranks->second.end() && found->second == call ? ranks->second.size() : 0;
}

void Roster::SetTraining(const std::string& worker, bool training) {
  absl::MutexLock lock(mutex_);
  if (training && members_->contains(worker)) {
    training_.insert(worker);
  } else {
    training_.erase(worker);
  }
}

bool Roster::IsTraining(const std::string& worker) const {
  absl::MutexLock lock(mutex_);
  return training_.contains(worker);
}

bool Roster::OthersAreTraining(const std::string& worker) const {
  absl::MutexLock lock(mutex_);
  return training_.size() > training_.count(worker);
}

void Roster::AskForRefresh(RefreshRequest request) {
  {
    absl::MutexLock lock(mutex_);
    refresh_ = std::move(request);
  }
  changed_.Raise();
}

uint64_t Roster::TakeRefreshRequest(const std::string& worker) {
  absl::MutexLock lock(mutex_);
  return refresh_.worker == worker ? std::exchange(refresh_, {}).number : 0;
}

bool Roster::Evict(const std::string& worker) {
  uint64_t join = 0;
  {
    absl::MutexLock lock(mutex_);
    if (evictions_.workers.insert(worker).second) ++evictions_.vacant_seats;
    join = JoinOf(*members_, worker);
  }
  if (join != 0) Leave(worker, join);
  return join != 0;
}

void Roster::UndoEviction(const std::string& worker) {
  absl::MutexLock lock(mutex_);
  evictions_.workers.erase(worker);
  // While there are members, the seat stays vacant, so that their rounds go on until the worker has
  // joined again. A run without members has no such sign, and so waits for the seat from now on.
  if (members_->empty())
    evictions_.vacant_seats = std::min(evictions_.vacant_seats, evictions_.workers.size());
}

bool Roster::IsEvicted(const std::string& worker) const {
  absl::MutexLock lock(mutex_);
  return evictions_.workers.contains(worker);
}

size_t Roster::vacant_seats() const {
  absl::MutexLock lock(mutex_);
  return evictions_.vacant_seats;
}

void Roster::FillSeats(const std::vector<std::string>& workers, size_t planned) {
  absl::MutexLock lock(mutex_);
  if (evictions_.vacant_seats == 0) return;
  size_t empty = planned;
  for (const std::string& worker : workers) {
    if (empty > 0 && !evictions_.workers.contains(worker)) --empty;
  }
  evictions_.vacant_seats = std::min(evictions_.vacant_seats, empty);
}

Evictions Roster::evictions() const {
  absl::MutexLock lock(mutex_);
  return evictions_;
}

void Roster::SetEvictions(Evictions evictions) {
  absl::MutexLock lock(mutex_);
  evictions_ = std::move(evictions);
}

std::shared_ptr<const Members> Roster::members() const {
  absl::MutexLock lock(mutex_);
  return members_;
}

}  // namespace gradwire::server
