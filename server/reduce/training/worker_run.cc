#include "server/reduce/training/worker_run.h"

#include <algorithm>
#include <utility>

#include "gradwire/error.h"
#include "server/reduce/training/settings_vote.h"

namespace gradwire::server {
namespace {

// A request is repeated after this time, unless a copy is arriving.
constexpr Seconds kAskAgainAfter{3};
// After a lost connection, a worker's step may arrive this long before its new Join.
constexpr std::chrono::seconds kJoinFollowsWithin{3};
// Workers are never this many steps ahead of the server's copy.
constexpr uint64_t kMostUnknownVersions = 1'000'000;

// Returns a contribution with the checksum that most of `voters` sent. The highest `rank` wins a
// tie, and then the first name, because seats are in name order.
const Contribution& Leader(const std::vector<const Contribution*>& voters,
                           absl::FunctionRef<uint64_t(const Contribution&)> rank) {
  absl::flat_hash_map<uint64_t, size_t> votes;
  for (const Contribution* voter : voters) ++votes[voter->checksum];
  return **std::ranges::max_element(voters, {}, [&](const Contribution* voter) {
    return std::pair(votes.at(voter->checksum), rank(*voter));
  });
}

}  // namespace

uint64_t WorkerRun::head() const {
  absl::MutexLock lock(mutex_);
  return HeadLocked();
}

bool WorkerRun::Admit(const std::string& worker, uint64_t number, bool guarded) {
  absl::MutexLock lock(mutex_);
  // Once a round has closed here, no honest worker is ahead of the server.
  const bool leaps = guarded && !agreeing_.empty() && number > HeadLocked();
  if (number < first_ || number + 1 < HeadLocked() || leaps) {
    std::erase(sources_, worker);
    return false;
  }
  admitted_ = std::max(admitted_, number + 1);
  // After a restart of the server, this is how it learns where the run is.
  if (number > HeadLocked()) {
    closed_ = number;
    sources_ = {worker};
    join_expected_until_ = environment_.now().steady + kJoinFollowsWithin;
  }
  return true;
}

absl::StatusOr<Agreement> WorkerRun::CloseRound(const Round& round, uint64_t number) {
  const std::shared_ptr<const Members> members = roster_->members();
  absl::MutexLock lock(mutex_);
  if (number < first_ || pauses_.in_use()) {
    return Error(Reason::kResultGone, "the round of version ", number,
                 " has not counted, because the model is getting other weights: call Refresh, and "
                 "load the model again");
  }
  std::vector<const Contribution*> all;
  // In the order of the seats, which is also that of their addresses.
  std::vector<const Contribution*> trusted;
  for (const Round::Seat& seat : round.seats()) {
    all.push_back(&seat.contribution);
    if (agreeing_.contains(seat.contribution.who.worker)) trusted.push_back(all.back());
  }
  // Usually only the workers that agreed in the last round vote. In a guarded round all do, because
  // the only one left of those might be the bad one. Seniority then breaks no tie, because a worker
  // can claim any.
  const bool votes = VotesOnSettings(round);
  const auto rank = [&](const Contribution& each) -> uint64_t {
    if (!votes) return each.seniority;
    return std::ranges::binary_search(trusted, &each) ? 1 : 0;
  };
  const Contribution& leader = Leader(votes || trusted.empty() ? all : trusted, rank);
  Agreement agreement{leader.checksum, votes ? VoteOnSchedule(round) : leader.schedule};

  closed_ = std::max(closed_, number + 1);
  const auto others = std::ranges::stable_partition(
      all, [&](const Contribution* each) { return each->checksum == leader.checksum; });
  agreeing_.clear();
  for (auto each = all.begin(); each != others.begin(); ++each)
    agreeing_.insert((*each)->who.worker);
  std::vector<std::string> sources;
  absl::flat_hash_set<std::string_view> listed;
  for (const Contribution* each : all) {
    if (listed.insert(each->who.worker).second) sources.push_back(each->who.worker);
    roster_->SetTraining(each->who.worker, true);
  }
  for (const std::string& worker : sources_) {
    if (members->contains(worker) && !listed.contains(worker)) sources.push_back(worker);
  }
  if (!members->contains(leader.who.worker))
    join_expected_until_ = environment_.now().steady + kJoinFollowsWithin;
  sources_ = std::move(sources);
  return agreement;
}

uint64_t WorkerRun::Restart() {
  absl::MutexLock lock(mutex_);
  earlier_first_ = std::exchange(first_, std::max(HeadLocked(), admitted_) + 1);
  return first_;
}

void WorkerRun::SkipUnknownVersions() {
  absl::MutexLock lock(mutex_);
  if (admitted_ == 0) admitted_ = HeadLocked() + kMostUnknownVersions;
}

void WorkerRun::CancelRestart() {
  absl::MutexLock lock(mutex_);
  if (first_ > copy_) first_ = earlier_first_;
}

bool WorkerRun::CanRefresh(uint64_t number) const {
  absl::MutexLock lock(mutex_);
  return number >= first_ && number > copy_;
}

void WorkerRun::NoteCopy(uint64_t number) {
  absl::MutexLock lock(mutex_);
  // The run starts at the first copy. A worker that outlived a restart of the server may be ahead
  // of that, but never behind it.
  if (first_ == 0) first_ = number;
  copy_ = number;
  copied_at_ = environment_.now().steady;
}

bool WorkerRun::AskForCopy(uint64_t wanted, const std::string& worker, uint64_t holds) {
  const std::shared_ptr<const Members> members = roster_->members();
  const Time now = environment_.now().steady;
  absl::ReleasableMutexLock lock(mutex_);
  if (holds < wanted) std::erase(sources_, worker);
  const bool is_unanswered = asked_.number > copy_ && members->contains(asked_.worker);
  if (receiving_.in_use() || (is_unanswered && now - asked_at_ < kAskAgainAfter)) return true;
  // The worker that was asked may be stuck at an earlier version, so the next one gets its turn.
  if (is_unanswered && std::erase(sources_, asked_.worker) > 0) sources_.push_back(asked_.worker);
  const auto source =
      std::ranges::find_if(sources_, [&](const auto& each) { return members->contains(each); });
  Roster::RefreshRequest request{worker, holds};
  if (source != sources_.end()) {
    request = {*source, wanted};
  } else if (holds < first_ || holds <= copy_) {
    return now < join_expected_until_;
  }
  asked_ = request;
  asked_at_ = now;
  lock.Release();
  roster_->AskForRefresh(std::move(request));
  return true;
}

void WorkerRun::Review() {
  absl::ReleasableMutexLock lock(mutex_);
  const uint64_t wanted = closed_;
  const bool is_due = wanted > std::max(copy_, first_) &&
                      environment_.checkpoint_schedule.IsDue(environment_.now().steady - copied_at_,
                                                             wanted - copy_);
  lock.Release();
  if (is_due) AskForCopy(wanted);
}

uint64_t WorkerRun::HeadLocked() const { return std::max({copy_, first_, closed_}); }

}  // namespace gradwire::server
