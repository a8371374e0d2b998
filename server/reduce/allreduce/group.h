// A group is a name under which workers all-reduce tensors, with no model and no optimizer. The RPC
// layer gets a Group from Reducers, and passes it the AllReduce calls.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "server/reduce/allreduce/group_result.h"
#include "server/reduce/allreduce/group_steps.h"
#include "server/reduce/allreduce/kept_results.h"
#include "server/reduce/round/round.h"
#include "server/reduce/round/round_driver.h"
#include "server/reduce/round/status_cache.h"
#include "server/reduce/upload/admission.h"
#include "server/runtime/async_mutex.h"
#include "server/runtime/usage_counter.h"

namespace gradwire::server {

// Runs the all-reduce rounds of one group, one round for each tag or step. Every change is made
// with the group's state mutex held. Submitted work runs even if the caller drops the future.
class Group final : public std::enable_shared_from_this<Group> {
 public:
  using Self = std::shared_ptr<Group>;

  // The parameters of an AllReduce call. AllReduceHeader in reduce.proto explains them.
  struct Order {
    std::string tag;
    RoundPolicy policy;
    uint64_t after_round = 0;
    GroupSteps::Request request;
    // True if the caller is too far behind to contribute, and may only learn what had become of an
    // earlier attempt.
    bool only_repeats = false;
  };

  // What a group shares with a model, if its rounds are that model's. `agree` is called as the
  // round of a step closes. Its result goes to every caller, and its error fails the round.
  struct Owner {
    std::shared_ptr<Roster> roster;
    std::shared_ptr<History> history;
    std::function<absl::StatusOr<Agreement>(const Round&, uint64_t step)> agree;
  };

  Group(Environment& environment, std::string name, size_t max_tensors);
  Group(Environment& environment, std::string name, size_t max_tensors, Owner owner);
  // Call it once, after construction. Rounds then notice members that join or leave.
  void WatchRoster() { driver_.Watch(roster(), weak_from_this()); }

  // Makes rounds wait briefly for workers that are reconnecting, until one round has closed.
  void NoteRestart() { was_restarted_ = true; }

  Roster& roster() { return *roster_; }
  const History& history() const { return *history_; }
  KeptResults& kept() { return kept_; }
  // The group is in use, and cannot be evicted, while a pointer returned by Use lives or while a
  // round is open.
  Self Use() { return users_.Track(shared_from_this()); }
  bool in_use() const { return users_.in_use() || has_open_round_; }

  // The entry point for an AllReduce call. Returns the terms for uploading the contribution.
  // `caller` is answered when its round has closed or failed.
  absl::StatusOr<Admission> Admit(Order order, Contribution contribution, Caller caller);
  Future<absl::StatusOr<GroupStatus>> Describe();
  // Returns a status for metrics without waiting for the state mutex. It counts only the rounds
  // that this process has closed.
  GroupStatus QuickStatus() const { return {name_, NamesOf(*roster_->members()), rounds_here_}; }
  // Schedules a check of the open rounds and kept results against their timeouts, the members and
  // memory use.
  void Review();
  // Answers the callers of every open round with `status`.
  void Fail(absl::Status status) { LockAndFail(shared_from_this(), std::move(status)); }
  // Ends the rounds of the steps before `step`, and refuses later contributions to them.
  void SkipTo(uint64_t step) { LockAndSkip(shared_from_this(), step); }
  // Takes an evicted worker's contributions out of the open rounds.
  Future<absl::Status> DropSeatsOf(const std::string& worker);

 private:
  // Identifies a round by either a tag or a step. Untagged rounds sort first, in step order.
  struct Key {
    std::string tag;
    uint64_t step = 0;

    auto operator<=>(const Key&) const = default;
  };

  // An open round, and the memory for its result.
  struct Open {
    GroupResult result;
    std::unique_ptr<Round> round;
    // True if no caller had a step number of its own, so that each took the group's.
    bool only_followers = true;
  };

  Detached LockAndContribute(Self self, Order order, Contribution contribution, Caller caller);
  Detached LockAndDescribe(Self self);
  Detached LockAndFail(Self self, absl::Status status);
  Detached LockAndSkip(Self self, uint64_t step);
  Detached LockAndDropSeats(Self self, std::string worker, Promise<absl::Status> done);
  Task<absl::Status> ReviewLocked();

  void DropLost(const Contributor* retrying);
  // Seats the contribution, and returns the key of its round. Returns nullopt if `caller` has been
  // answered with the result of a closed round.
  absl::StatusOr<std::optional<Key>> TakeSeat(const Order& order, Contribution contribution,
                                              Reservation room, Caller& caller);
  // Returns the kept answer if the caller's round has closed, or nullopt if it has not. Fails if
  // the round has closed and its result is no longer kept.
  absl::StatusOr<std::optional<Answer>> FindClosedAnswer(const Key& key,
                                                         const Contributor& who) const;
  // Fails the open rounds of earlier steps that `worker` has skipped. A round whose callers had no
  // step of their own may be moved to the chosen step instead.
  void EndEarlierSteps(GroupSteps::Choice choice, const std::string& worker);
  Task<absl::Status> Advance(Key key);
  Task<absl::Status> CloseRound(const Key& key, Open& open);
  // Returns the status without its open round.
  GroupStatus StatusLocked() const;
  absl::Status StepIsGone(uint64_t step, uint64_t others) const;

  Environment& environment_;
  const std::string name_;
  const size_t max_tensors_;
  const std::shared_ptr<Roster> roster_;
  const std::shared_ptr<History> history_;
  const decltype(Owner::agree) agree_;
  // The contributions to guarded rounds have their own account, in which those rounds tie memory.
  const std::shared_ptr<Account> guarded_ = environment_.memory.NewAccount();
  AsyncMutex state_mutex_;
  StatusCache<GroupStatus> status_cache_;
  KeptResults kept_{environment_.memory};
  std::atomic<uint64_t> rounds_here_ = 0;
  std::atomic<bool> has_open_round_ = false;
  std::atomic<bool> was_restarted_ = false;
  // True if no round is open and no result is kept, so that there is nothing to review.
  std::atomic<bool> idle_ = true;
  UsageCounter users_;
  RoundDriver driver_{environment_, agree_ ? "model" : "group", name_, state_mutex_,
                      [this] { return ReviewLocked(); }};
  // The number of contributions that are waiting for the state mutex.
  std::atomic<size_t> queued_ = 0;

  // The members below are guarded by the state mutex.
  std::map<Key, Open> open_;
  GroupSteps steps_;
  uint64_t closed_rounds_ = 0;
  RequestLog<uint64_t> closed_tags_{kRememberedRequests, environment_.memory};
  CountedRequests counted_{kRememberedRequests, environment_.memory};
};

}  // namespace gradwire::server
