// The logic for closing, expiring and folding open rounds, which Trainer and Group share.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "server/reduce/round/history.h"
#include "server/reduce/round/opposition.h"
#include "server/reduce/round/outliers.h"
#include "server/reduce/round/round.h"
#include "server/runtime/async_mutex.h"

namespace gradwire::server {

// Moves open rounds forward. A Trainer and a Group each have one, and pass in what is particular to
// them: how a round is closed, and how it is folded.
class RoundDriver {
 public:
  using Action = std::function<Task<absl::Status>()>;

  struct Actions {
    // Computes the round's result and answers its callers.
    Action close;
    // Sums the contributions that are staged so far, to free their memory.
    Action fold;
    // The account that holds the memory of a guarded round's contributions.
    Account* staging = nullptr;
    // An all-reduce round's tag, for error messages.
    std::string_view tag;
  };

  struct Result {
    absl::Status status;
    // The round has closed or failed, and its owner must discard it.
    bool ended = false;
  };

  // `kind` is "model" or "group". `review` checks all of the owner's open rounds, and is run with
  // `state_mutex` held.
  RoundDriver(Environment& environment, std::string_view kind, std::string name,
              AsyncMutex& state_mutex, Action review);

  // Requests a review whenever a member joins or leaves, for as long as `owner` lives.
  void Watch(Roster& roster, std::weak_ptr<void> owner);

  // Runs `review` once the mutex is free, unless a review is already waiting for it. `owner` keeps
  // this driver alive until then. Thread-safe.
  void RequestReview(std::shared_ptr<void> owner);

  // Acts on the round's verdict: closes the round, fails it if it has expired, or folds it if
  // others are waiting for memory. The caller must hold the mutex.
  Task<Result> Advance(Round& round, Verdict verdict, const Actions& actions);

  // Completes the record of a round whose arithmetic is done, logs its outliers, and adds it to
  // `history`. The caller must hold the mutex.
  void Record(const Round& round, const std::shared_ptr<RoundRecord>& record, History& history);

 private:
  Detached Review(std::shared_ptr<void> self);

  Environment& environment_;
  const std::string_view kind_;
  const std::string name_;
  AsyncMutex& state_mutex_;
  const Action review_;
  std::atomic<bool> review_is_queued_ = false;
  Signal::Subscription roster_changes_;
  OppositionFinder opposition_;
  OutlierFinder outliers_;
  // The earliest time for the log's next line about outliers.
  Time next_warning_;
};

}  // namespace gradwire::server
