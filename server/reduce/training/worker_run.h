// Follows the run of a model whose workers step their own optimizers. The workers then hold the
// newest version, and the server's model is a copy that one of them refreshes now and then. The
// model's Trainer asks this class which contributions belong to the run, and whom to ask for a
// copy.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/runtime/usage_counter.h"

namespace gradwire::server {

// Every round takes the workers from one version number to the next, and the copy is published
// under the number that its sender held. Thread-safe.
class WorkerRun {
 public:
  WorkerRun(Environment& environment, std::shared_ptr<Roster> roster)
      : environment_(environment), roster_(std::move(roster)) {}

  // Returns the number of the newest version that the workers or the server are known to hold.
  uint64_t head() const;
  // Returns false if a worker that holds version `number` must load the model before it
  // contributes. A worker that is one round behind is admitted, because it can still get that
  // round's result. If rounds are `guarded`, one worker's word cannot move the run ahead.
  bool Admit(const std::string& worker, uint64_t number, bool guarded);
  // Notes that the round from version `number` has closed, and returns what its workers agree on.
  // Fails with RESULT_GONE if the run is paused or has ended, because their step would be lost.
  absl::StatusOr<Agreement> CloseRound(const Round& round, uint64_t number);

  // Ends the workers' run in favour of other weights, and returns an unused number for those.
  uint64_t Restart();
  // Until a worker has stepped, as after a restart of the server, the workers may hold versions
  // that the server does not know of. This makes the next Restart choose a number beyond those.
  void SkipUnknownVersions();
  // Undoes Restart, because the other weights could not be published.
  void CancelRestart();
  // Returns whether version `number` is of the current run, and newer than the copy.
  bool CanRefresh(uint64_t number) const;
  void NoteCopy(uint64_t number);
  // The run is paused while this is in use: no round closes, and so the head stays where it is.
  UsageCounter& pauses() { return pauses_; }
  // Counts the refreshes that are being uploaded.
  UsageCounter& receiving() { return receiving_; }

  // Asks a member for a copy of version `wanted` or later. Returns false if none can send one. If
  // `worker` is not empty, it is the member that wants the copy, and it holds version `holds`.
  bool AskForCopy(uint64_t wanted, const std::string& worker = "", uint64_t holds = 0);
  // Asks for a copy if the checkpoint schedule says so. Call it often.
  void Review();

 private:
  uint64_t HeadLocked() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  Environment& environment_;
  const std::shared_ptr<Roster> roster_;
  UsageCounter pauses_;
  UsageCounter receiving_;
  mutable absl::Mutex mutex_;
  // The number of the server's copy, and when it arrived.
  uint64_t copy_ ABSL_GUARDED_BY(mutex_) = 0;
  Time copied_at_ ABSL_GUARDED_BY(mutex_);
  // The numbers of the run's first version, and of the first version before the last Restart.
  uint64_t first_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t earlier_first_ ABSL_GUARDED_BY(mutex_) = 0;
  // The highest number that a closed round has produced, and that an admitted one may produce.
  uint64_t closed_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t admitted_ ABSL_GUARDED_BY(mutex_) = 0;
  // The members that could send a copy, best first. Those in `agreeing_` agreed in the last round.
  // The others have drifted from them, or missed that round.
  std::vector<std::string> sources_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> agreeing_ ABSL_GUARDED_BY(mutex_);
  Roster::RefreshRequest asked_ ABSL_GUARDED_BY(mutex_);
  Time asked_at_ ABSL_GUARDED_BY(mutex_);
  Time join_expected_until_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
