// A round collects contributions from workers, to be combined into one result. Trainer and Group
// both keep their open rounds in this class.
//
// A seat is one contribution's place in a round. To fold a round is to add its staged contributions
// into one running result, so that their memory can be freed. A write is a change that a worker
// made to its weights outside the optimizer. round_sums.cc defines the methods that gather and
// fold contributions, round_guards.cc those that measure, bound and put them to a vote, and
// saved_round.cc those that save and restore a round.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "gradwire/server_status.h"
#include "server/reduce/environment.h"
#include "server/reduce/round/answer.h"
#include "server/reduce/round/guards.h"
#include "server/reduce/round/quorum.h"
#include "server/reduce/round/roster.h"
#include "server/reduce/round/row_sums.h"
#include "server/reduce/round/saved_round.h"
#include "server/reduce/upload/contribution.h"
#include "server/runtime/task.h"

namespace gradwire::server {

// How long the first round after a restart waits for the previous workers. The bundled clients try
// to reconnect at least once a second.
inline constexpr std::chrono::seconds kRejoinWithin{3};

// Returns the size of a tensor's running result in a folded round.
uint64_t FoldedBytes(const Layout::Entry& entry);

// The seats of one open round, of a model or of a group. The owner's state mutex guards it.
class Round {
 public:
  struct Seat {
    Contribution contribution;
    Disposition disposition;
    // True if the call that took this seat asked to wait for the round's result.
    bool waits = false;
    // The calls to answer. There can be more than one after a retry.
    std::vector<Caller> callers;
    // How long the round had to wait for this contribution.
    Seconds lateness{};
    // The weight that the worker sent, which `max_weight` may have lowered in `contribution`.
    double claimed_weight = 0;
    // Equal for contributions that have the same tensors.
    uint64_t tensors_hash = 0;
    // The sum of the squares of the gradients' values that have been read so far.
    double squares = 0;
    // The factor that brings the gradients within `max_norm`. It is set once the seat is screened.
    std::optional<double> scale;
    // True if the worker keeps pointing against the others, so that its gradients vote for zero.
    bool opposes = false;
    // In a guarded round, the memory that the seat cannot give up while the round is open.
    std::shared_ptr<void> tie;

    // Returns the weight of the seat's terms in a gradient's sum.
    double gradient_weight() const { return contribution.who.weight * scale.value_or(1); }
  };

  // One reduction for each tensor that some worker sent, in the order of `result_layout`, with
  // `output` not yet set. `places[i]` is the index in `result_layout` of reduction i. A gradient's
  // divisor is the total weight of all contributions, and a buffer's is the weight of the ones that
  // sent it.
  struct Work {
    std::vector<uint32_t> places;
    std::vector<Reduction> reductions;
  };

  // `result_layout` is the layout that contributions are summed into. It may grow. `owner` is this
  // server's name for the model or the group.
  Round(RoundPolicy policy, std::shared_ptr<const Layout> result_layout,
        std::shared_ptr<const Members> members, Time now, std::string_view owner = "");

  const RoundPolicy& policy() const { return policy_; }
  std::vector<Seat>& seats() { return seats_; }
  const std::vector<Seat>& seats() const { return seats_; }

  // Returns the seat that an earlier attempt of this request took, or null.
  Seat* FindRequest(const Contributor& who);
  // Returns the seat that this worker took in an earlier call that asked to wait, or null.
  Seat* FindWaiting(const std::string& worker);
  // Handles a new request from a worker that already has `seat`. If the first call is still
  // waiting, the new one is refused. Otherwise the worker has restarted: its first contribution
  // stands, and `caller` gets the round's result with `outcome`.
  static void Rejoin(Seat& seat, Caller caller, Outcome outcome);
  // Attaches `caller` to the seat, so that it gets the seat's disposition when the round ends.
  static void AttachCaller(Seat& seat, Caller caller);
  // Seats a contribution. The returned reference is valid until the next call to Add.
  Seat& Add(Contribution contribution, bool waits, Time now);

  // Removes the seats whose uploads were lost. An unfinished upload of the request that `retrying`
  // repeats counts as lost too. Returns false if this removed the last seat. Call it only before
  // the round closes.
  bool DropLost(const Contributor* retrying = nullptr);
  // Removes the worker's seats, except any that has been folded, and answers its callers with
  // `status`. Returns false if no seat is left. Call it only before the round closes.
  bool DropSeatsOf(const std::string& worker, const absl::Status& status);
  // Returns true if some contribution took its seat during its upload, so that not all values are
  // known before the arithmetic starts.
  bool overlapped() const { return overlapped_; }
  // Returns true if the round's contributions count only once they are confirmed.
  bool provisional() const { return !seats_.empty() && seats_.front().contribution.provisional; }
  // Returns how many contributions have arrived in full and, if provisional, been confirmed.
  size_t CountWhole() const;
  // Returns the weighted mean of each metric that the confirmations have brought.
  Metrics TakeConfirmedMetrics();

  // Makes the round wait until `deadline` for these workers to join again after a server restart.
  void ExpectBack(const std::vector<std::string>& workers, Time deadline);
  // Makes the round wait until `deadline`, and then for every worker that has joined.
  void ExpectAnyone(Time deadline) {
    expects_anyone_ = true;
    expected_until_ = deadline;
  }
  bool HasSeatOf(const std::string& worker) const { return seats_by_worker_.contains(worker); }
  // Returns true if some caller is blocked on the result.
  bool Watched() const;
  // Returns true if the round holds a contribution whose caller did not wait for the result, and so
  // will not send it again.
  bool HasAccepted() const;
  // For an expired round, fails the waiting callers and removes their seats, but keeps the other
  // contributions. Returns false and changes nothing if the whole round must fail instead, because
  // there are no other contributions or a waiting one has already been folded.
  bool FailWaiting(const absl::Status& status);

  // Decides whether the round should close, given the current members and vacant seats.
  Verdict Review(const Roster& roster, Time now);
  Seconds Age(Time now) const { return now - opened_at_; }
  bool Overdue(Time now) const { return TimeUsed(now) >= policy_.timeout; }
  // Returns the error for an expired round, which lists who contributed and who did not.
  absl::Status Expiry(std::string_view owner) const;
  OpenRound Describe(Time now) const;
  // Returns a function that describes the closed round, and that any thread may call. It lists the
  // workers that are still uploading as awaited.
  std::function<OpenRound(Time)> Describer() const;

  // Frees the staged tensors by combining them into one running result for each tensor.
  // `memory_for` is called once per place, and must return a buffer of that tensor's FoldedBytes.
  // For a tensor that was sent only as rows it may return null, and the rows are then kept.
  Task<absl::Status> Fold(Environment& environment, std::function<Buffer(uint32_t)> memory_for);
  // Folds only the rows of sparse tensors, which Gather would miss. Call it on the executor.
  absl::Status FoldRows(absl::FunctionRef<Buffer(uint32_t)> memory_for);
  // Merges the workers' writes into one copy of each written tensor, which survives Fold. `current`
  // holds the model's weights. The copies are allocated from the pool, without a reservation.
  void FoldWrites(Environment& environment, const Bundle& current);
  // Returns true if Fold would free some contribution's memory.
  bool CanFold() const;
  // Ties the memory of a guarded round's seats in `account`, from which they were reserved.
  void TieSeats(Account& account);
  // Returns the round's state for a checkpoint. Every contribution must have been folded.
  SavedRound Save() const;
  // Loads a saved round into this one, which must have no seats. `memory_for` returns a buffer of
  // the given size, or throws.
  absl::Status Restore(const SavedRound& saved, Time now,
                       absl::FunctionRef<Buffer(const SavedRound::Folded&, uint64_t)> memory_for);

  // Sorts the seats by worker name, which fixes the order of summation, and returns the round's
  // record. No seat may be added afterwards.
  std::shared_ptr<RoundRecord> Close(uint64_t number, Moment now);
  // Measures what the pass of a sum does not: rows and, with `max_norm`, all else beforehand. Await
  // it on the executor, before anything is folded or gathered.
  Task<absl::Status> Screen(Environment& environment);
  // Removes from `work` the tensors that too few of a guarded round's workers sent. Gradients stay,
  // unless they are for a step. Await it on the executor.
  Task<absl::Status> DropMinorities(Environment& environment, Work& work, bool for_step);
  // Adds what a pass over gathered reductions has read to the seats' squares.
  void NoteSquares(const Pass& pass);
  // Returns why the contributions must not be combined at all, or else an empty string.
  std::string ReasonToSkip() const;
  // Returns the reductions that combine the contributions. With `whole_only`, as for a fold, it
  // skips contributions that still have an UploadProgress, and divides only by the weights of each
  // tensor's own terms.
  Work Gather(bool whole_only = false) const;
  // Returns the rows that have not been folded, by place.
  std::map<uint32_t, std::vector<RowTerm>> GatherRows() const;
  // Returns the reductions that merge the workers' writes, with `output` and `current` not yet set.
  Work GatherWrites() const;
  // Returns an upper bound on the magnitude of any combined element, not counting buffers.
  double Bound() const;
  void DropTensors();
  // Settles each seat's disposition, and records its request in `counted` under round `number`. If
  // `skipped` is not empty, it is the reason why the round changed nothing.
  void RecordOutcomes(uint64_t number, const std::string& skipped, CountedRequests& counted);

  // Returns what each worker did in this round, for the EventLog. Call it after RecordOutcomes, or
  // with `expired` before the round's callers are failed.
  std::vector<WorkerEvent> Events(uint64_t number, Time now, bool expired = false) const;

  // Visits every caller, even one that has been answered or has disconnected. Answering such a
  // caller again has no effect.
  void ForEachCaller(absl::FunctionRef<void(Caller&)> visit);
  // Frees the tensors, and answers every caller with `status`.
  void Fail(const absl::Status& status);

 private:
  // One tensor's running result, and the weight with which it enters later sums.
  struct Folded {
    Buffer values;
    double weight = 0;
  };

  // Returns the number of workers that have a vote.
  uint32_t CountVoters() const;
  // Sets up a guarded round's vote on one tensor, if it gets one. Returns false if no term is left.
  bool Guard(Reduction& reduction, bool is_write, uint32_t voters) const;
  Metrics MedianMetrics() const;

  // Returns how much of the timeout has passed.
  Seconds TimeUsed(Time now) const { return now - std::max(opened_at_, unconfirmed_at_); }
  void IndexSeats();
  std::vector<std::string> Arrived() const;
  std::vector<std::string> Awaited() const;

  const RoundPolicy policy_;
  const double norm_bound_;
  const std::shared_ptr<const Layout> result_layout_;
  const std::shared_ptr<const Members> first_members_;
  Time opened_at_;
  // The last time at which the round was provisional and nobody had confirmed. The workers were
  // still computing then, which the timeout is not meant to cover.
  Time unconfirmed_at_;
  std::shared_ptr<const Members> members_;
  absl::flat_hash_set<std::string> awaited_;
  absl::flat_hash_set<std::string> expected_back_;
  bool expects_anyone_ = false;
  Time expected_until_;
  std::vector<Seat> seats_;
  absl::flat_hash_map<std::string, std::vector<size_t>> seats_by_worker_;
  bool overlapped_ = false;
  absl::flat_hash_map<uint32_t, Folded> folded_;
  absl::flat_hash_map<uint32_t, Folded> folded_writes_;
};

}  // namespace gradwire::server
