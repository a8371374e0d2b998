#include "server/reduce/round/roster.h"

#include <utility>

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "gradwire/error.h"

namespace gradwire::server {

std::vector<std::string> NamesOf(const Members& members) {
  std::vector<std::string> names;
  names.reserve(members.size());
  for (const auto& [name, join] : members) names.push_back(name);
  return names;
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

std::shared_ptr<const Members> Roster::members() const {
  absl::MutexLock lock(mutex_);
  return members_;
}

}  // namespace gradwire::server
