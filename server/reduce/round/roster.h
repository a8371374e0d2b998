// Tracks the members of a model or a group. A member is a worker that holds a Join call open, so
// the server knows that it is alive and rounds can wait for it.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/reduce/round/event_log.h"
#include "server/runtime/executor.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// Maps each member's name to its join number, which is different for every Join call.
using Members = absl::btree_map<std::string, uint64_t>;

std::vector<std::string> NamesOf(const Members& members);

// The workers that have been evicted from a model.
struct Evictions {
  std::set<std::string> workers;
  // How many of the seats that they left are still empty. Rounds do not wait for those.
  size_t vacant_seats = 0;
};

// Returns the EVICTED error.
absl::Status WorkerEvicted(std::string_view model, std::string_view worker);

// The members of one model or group. Thread-safe.
class Roster {
 public:
  Roster(MemoryBudget& memory, std::function<Moment()> now) : events_(memory, std::move(now)) {}

  // Adds a member and returns its join number. This replaces an earlier Join under the same name.
  absl::StatusOr<uint64_t> Join(const std::string& worker, bool training = false);
  // Removes a member, unless a newer Join has replaced the one numbered `join`.
  void Leave(const std::string& worker, uint64_t join);

  // These track the Join calls of a team, which is several processes that act as one worker.
  // AddRank returns a number for the call, which replaces any earlier call of the same rank.
  uint64_t AddRank(const std::string& team, uint32_t rank);
  void RemoveRank(const std::string& team, uint32_t rank, uint64_t call);
  // Returns how many ranks the team has here, or 0 if `call` has been replaced.
  size_t CountRanks(const std::string& team, uint32_t rank, uint64_t call) const;

  // Marks whether a member is taking part in the current training run. While one is, a worker that
  // is just starting must not reset the run. The mark is cleared when the member's Join ends.
  void SetTraining(const std::string& worker, bool training);
  bool IsTraining(const std::string& worker) const;
  bool OthersAreTraining(const std::string& worker) const;

  // Asks a member to refresh the server's copy of the model, from version `number` on.
  struct RefreshRequest {
    std::string worker;
    uint64_t number = 0;
  };
  void AskForRefresh(RefreshRequest request);
  // Returns the number that `worker` has been asked for since the last such call, or 0.
  uint64_t TakeRefreshRequest(const std::string& worker);

  // Ends the worker's membership, and bars its name. Returns whether it was a member.
  bool Evict(const std::string& worker);
  void UndoEviction(const std::string& worker);
  bool IsEvicted(const std::string& worker) const;
  size_t vacant_seats() const;
  // Notes that these workers have made up a round that had `planned` seats, and so have filled any
  // vacant ones among those.
  void FillSeats(const std::vector<std::string>& workers, size_t planned);
  Evictions evictions() const;
  void SetEvictions(Evictions evictions);

  // Returns an immutable snapshot. The pointer stays the same until someone joins or leaves.
  std::shared_ptr<const Members> members() const;
  Signal& changed() { return changed_; }
  // The roster logs joins and leaves here, and the model's Trainer or the Group logs its rounds.
  EventLog& events() { return events_; }

 private:
  EventLog events_;
  Signal changed_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Members> members_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Members>();
  absl::flat_hash_set<std::string> training_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, absl::flat_hash_map<uint32_t, uint64_t>> teams_
      ABSL_GUARDED_BY(mutex_);
  RefreshRequest refresh_ ABSL_GUARDED_BY(mutex_);
  Evictions evictions_ ABSL_GUARDED_BY(mutex_);
  uint64_t joins_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Returns the worker's join number, or 0 if it is not a member.
inline uint64_t JoinOf(const Members& members, const std::string& worker) {
  const auto found = members.find(worker);
  return found == members.end() ? 0 : found->second;
}

}  // namespace gradwire::server
