// The server's side of training one model. The RPC layer gets a model's Trainer from Reducers, and
// passes it the Reduce service's calls. trainer.cc has its settings and its status, and each
// trainer_*.cc file one other part.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "common/base/limits.h"
#include "gradwire/server_status.h"
#include "server/reduce/allreduce/group.h"
#include "server/reduce/round/history.h"
#include "server/reduce/round/round_driver.h"
#include "server/reduce/round/status_cache.h"
#include "server/reduce/training/checkpoint.h"
#include "server/reduce/training/restore.h"
#include "server/reduce/training/seniority.h"
#include "server/reduce/training/stepper.h"
#include "server/reduce/training/worker_run.h"
#include "server/reduce/upload/admission.h"
#include "server/reduce/upload/layout_matcher.h"
#include "server/runtime/usage_counter.h"

namespace gradwire::server {

// Holds one model's training settings, open round and history. Every change is made with the
// model's state mutex held, so pushes, contributions and steps happen in a single order.
// Submitted work runs even if the caller drops the future.
class Trainer final : public Model::Observer, public std::enable_shared_from_this<Trainer> {
 public:
  Trainer(Environment& environment, std::shared_ptr<Model> model, std::shared_ptr<Roster> roster,
          size_t max_tensors);
  // Call it once, after construction. Rounds then notice members that join or leave.
  void WatchRoster() { driver_.Watch(roster(), weak_from_this()); }

  Model& model() const { return *model_; }
  History& history() { return *history_; }
  bool configured() const { return configured_; }
  bool steps_on_workers() const { return workers() != nullptr; }
  // The account that uploads reserve their memory from. One contribution always fits in it.
  Account& staging() const { return *staging_; }

  // Sets the training settings. If the model already has some, `replace` changes them from the next
  // round on. Without `replace` they stay, and the call fails if `training` conflicts with them.
  Future<absl::StatusOr<ConfigureResult>> Configure(const Training& training, bool replace);
  // The entry point for a Step call. Returns the terms for uploading the contribution. `caller` is
  // answered after the contribution has been staged and processed.
  absl::StatusOr<Admission> Admit(Contribution contribution, Caller caller);
  // The same for an AllReduce call of a worker that steps for itself, and holds version `number`.
  absl::StatusOr<Admission> AdmitWorkerStep(uint64_t number, Contribution contribution,
                                            Caller caller);

  // The fields of RefreshRequest and RefreshResponse in reduce.proto.
  struct RefreshOrder {
    std::string worker;
    uint64_t holds = 0;
    uint64_t wanted = 0;
  };
  struct Refreshed {
    ModelInfo model;
    uint64_t wanted = 0;
  };
  // Asks a worker to refresh the server's copy, if necessary. It does not wait for the copy, so
  // call it again when the model or its members have changed.
  Future<absl::StatusOr<Refreshed>> Refresh(const RefreshOrder& order);
  // No other worker is asked for a refresh while the result lives. Hold it during the upload of
  // one.
  std::shared_ptr<void> BeginRefresh() const;
  // Workers that step for themselves take no step while the result lives: their rounds end as
  // stale.
  std::shared_ptr<void> PauseWorkers() const;
  // Brings a shard that has fallen behind up to version `number`. It closes the open round as it
  // stands and, if still behind, republishes the weights under that number. It does nothing while a
  // contribution is being uploaded.
  Future<absl::StatusOr<ModelInfo>> CatchUp(uint64_t number, uint64_t steps);
  Future<absl::StatusOr<ModelStatus>> Describe();
  // Returns a status for metrics without waiting for the state mutex, or nullopt if the model has
  // no version. The open round has only its age set, and only rounds closed by this process count.
  std::optional<ModelStatus> QuickStatus() const;
  // Returns true if Review may have work to do, and a checkpoint would hold something new.
  bool is_active() const { return round_is_open_ || steps_on_workers(); }
  // Schedules a check of the open round, if any, against its timeout, the members and memory use.
  void Review();

  struct OptimizerState {
    ModelInfo model;
    Bundle tensors;
    bool pushed_since = false;
  };
  // These implement GetOptimizerState and SetOptimizerState, which reduce.proto describes. The
  // model must be configured.
  Future<absl::StatusOr<OptimizerState>> GetState(const std::optional<Version>& have);
  Future<absl::StatusOr<RestoreResult>> SetState(RestoreOrder order, Bundle bundle,
                                                 Reservation reservation,
                                                 CheckpointStore::Writer write);
  // Implements Reduce.GetWrites: returns the tensors that workers in the open round have changed
  // outside the optimizer. Nullopt means that the caller should wait for `seated` or for a new
  // version, and then ask again.
  Future<absl::StatusOr<std::optional<Bundle>>> GetWrites(const std::string& worker,
                                                          const Version& base);
  // Raised whenever a contribution takes a seat in the open round.
  Signal& seated() { return seated_; }
  Roster& roster() const { return *roster_; }
  // Returns a checkpoint of the model between steps. Release its optimizer tensors promptly,
  // because they may hold the state mutex.
  Future<absl::StatusOr<Checkpoint>> Capture();
  // Saves the model as it will be once `pending` is published. If `state` is not null, it is saved
  // instead of the optimizer's current state. The caller must hold the state mutex.
  Task<absl::Status> SaveAhead(const Model::Pending& pending, const CheckpointStore::Writer& write,
                               const TensorList* state = nullptr);
  // Loads the training state from a checkpoint. The model must have just been restored, and must
  // not be visible to any other thread yet.
  absl::Status Restore(const Checkpoint& checkpoint);
  // Publishes a checkpoint's `weights` in a new epoch, with its optimizer state and its position.
  // The change is saved with `write` first.
  Future<absl::StatusOr<ModelInfo>> Rollback(RollbackOrder order, Checkpoint checkpoint,
                                             Bundle weights, Reservation reservation,
                                             CheckpointStore::Writer write);
  Future<absl::StatusOr<RunSoFar>> DescribeRun();

  // Bars a worker's name at once, or with `undo` lets it in again. Returns whether the worker was a
  // member. It takes no state mutex, which a round with overlap may hold for that very worker.
  // `seated` has the workers in the open round, if they are known.
  absl::StatusOr<bool> Evict(const std::string& worker, bool undo,
                             std::span<const std::string> seated = {});
  // Completes Evict: takes the worker's contribution out of the open round, if it is evicted.
  Future<absl::StatusOr<bool>> SettleEviction(const std::string& worker);

 private:
  // What errors call it.
  static constexpr std::string_view kOptimizerState = "the optimizer's state";

  using Self = std::shared_ptr<Trainer>;
  struct HeldLock {
    Self trainer;
    AsyncMutex::Guard guard;
  };
  using Hold = std::shared_ptr<HeldLock>;
  template <typename Result>
  using Work = Task<absl::StatusOr<Result>>;

  // Runs the coroutine `work` on the executor with the state mutex held, unless the model has been
  // deleted. `work` and its captures live until it has finished. The mutex is released when the
  // last copy of the Hold passed to `work` is destroyed.
  template <typename Result, typename Function>
  Future<absl::StatusOr<Result>> WithLock(Function work) {
    Future<absl::StatusOr<Result>> future;
    [](Self self, Function work, auto promise) -> Detached {
      // Queue for the mutex first, so that work which a new version prompts sees that version.
      const auto hold = std::make_shared<HeldLock>(self);
      hold->guard = co_await self->model_->state_mutex().Lock();
      co_await ResumeOn(self->environment_.executor);
      if (self->model_->deleted()) co_return promise.Set(ModelNotFound(self->model_->name()));
      promise.Set(co_await work(hold));
    }(shared_from_this(), std::move(work), future.promise());
    return future;
  }

  // Returns a partial checkpoint, without the model, the weights or the optimizer's state.
  Checkpoint SettingsAndHistory() const;
  absl::Status RestoreRound(const SavedRound& saved);

  // What a Trainer has only while the workers step. It is replaced, and never changed.
  struct Workers {
    std::shared_ptr<WorkerRun> run;
    std::shared_ptr<Group> group;
    RoundPolicy policy;
    // The number of the server's copy.
    uint64_t copy = 0;
  };
  std::shared_ptr<const Workers> workers() const;
  void FollowWorkerPlan(const Snapshot& snapshot);
  // Returns the optimizer's state, wherever it is kept. The model must be configured.
  absl::StatusOr<TensorList> State();

  uint64_t NumberAfter(uint64_t current) override;
  absl::Status OnDraft(const Snapshot& next, Reserve reserve) override;
  void OnDiscard() override;
  void OnPush(const SnapshotPtr& next, const Layout& pushed) override;
  void OnDelete() override;

  // Implements Admission::accept_specs.
  absl::StatusOr<uint64_t> AcceptSpecs(Admission& terms);

  Detached LockAndContribute(Self self, Contribution contribution, Caller caller);
  Detached LockAndDescribe(Self self);
  Task<absl::Status> ReviewLocked();

  // Returns the part of the status that needs no state mutex.
  ModelStatus StatusAt(const Snapshot& current) const;
  ModelStatus StatusLocked() const;
  // Validates the settings of a Configure call, and installs them if they should take effect.
  absl::StatusOr<ConfigureResult> Adopt(Training training, bool replace);
  // Reserves memory for `plan`, and makes it current, or next if a round is open.
  absl::Status Install(Plan plan);
  // Applies the hyperparameters that were sent with a step to the current plan.
  absl::Status AdoptStepSettings(const std::vector<ParameterGroup>& groups);
  void FollowPlan(const Snapshot& snapshot);

  // Returns the seat that the contribution takes, or that an earlier attempt of the request took.
  // Returns null if `caller` has been answered, or attached to its worker's existing seat.
  Round::Seat* TakeSeat(Contribution contribution, Caller& caller);
  // Fails if the plan or the worker's token does not allow this step. Applies the token's limits.
  absl::Status CheckAgainstPlan(Contribution& contribution, const Caller& caller) const;
  // Logs a contribution that is refused without taking a seat.
  void LogRefusal(const Contribution& contribution, Outcome outcome);
  // Drops the tensors that rounds do not use. Moves the worker's writes to `contribution.writes` if
  // `keep_writes` is true, and otherwise drops them too.
  void SeparateWrites(Contribution& contribution, bool keep_writes) const;
  std::optional<Disposition> ReasonNotToCount(const Contribution& contribution,
                                              const Caller& caller, const Snapshot& current) const;
  Task<absl::Status> Advance(Verdict verdict);
  // Allocates a tensor's running result, which the floor of the stepper's account covers.
  Buffer MemoryForSum(uint32_t tensor) const;
  Task<absl::Status> FoldRound();
  Task<absl::Status> CloseRound();
  // Closes the round, steps the optimizer by `method`, publishes the version and answers the
  // callers.
  Task<absl::Status> StepRound(StepMethod& method);
  // Adopts the optimizer settings that the closed round's workers have sent. Returns the schedule
  // for the next version, or nullopt if it stays as it is.
  absl::StatusOr<std::optional<Schedule>> AdoptRoundSettings();
  // Keeps provisional and ordinary contributions in separate rounds: withdraws an open provisional
  // round for an ordinary contribution, and fails if a provisional one could not count.
  absl::Status MakeWayFor(const Contribution& contribution, const Caller& caller);
  // Withdraws the open provisional round, and returns true, if it cannot act on `verdict` or wait.
  bool WithdrawIfStuck(Verdict verdict);
  Task<absl::Status> CloseProvisionalRound();
  void StartRound(Time now);
  void EndRound();
  Answer AnswerFor(const Caller& caller, const SnapshotPtr& snapshot, RecordPtr record);

  Environment& environment_;
  const std::shared_ptr<Model> model_;
  const std::shared_ptr<Roster> roster_;
  const size_t max_tensors_;
  const std::shared_ptr<Account> staging_;
  // This holds about 10,000 rounds with four workers and one metric each.
  const std::shared_ptr<History> history_ =
      std::make_shared<History>(environment_.memory, 6 * kMiB);
  Signal seated_;
  std::atomic<bool> configured_ = false;
  std::atomic<bool> overlaps_ = false;
  std::atomic<bool> bounds_norms_ = false;
  // Contributions that were admitted and have not reached their round yet.
  UsageCounter uploads_;
  LayoutMatcher matcher_;
  StatusCache<ModelStatus> status_cache_;
  std::atomic<bool> round_is_open_ = false;
  std::atomic<Time> round_opened_at_;
  uint64_t restored_rounds_ = 0;
  mutable absl::Mutex mutex_;
  std::shared_ptr<const Workers> workers_ ABSL_GUARDED_BY(mutex_);
  RoundDriver driver_{environment_, "model", model_->name(), model_->state_mutex(),
                      [this] { return ReviewLocked(); }};

  // The members below are guarded by the model's state mutex.
  std::unique_ptr<Stepper> stepper_;
  // The optimizer state that workers which step for themselves have sent, exactly as they sent it.
  Bundle worker_state_{std::make_shared<Layout>()};
  bool pushed_since_worker_state_ = false;
  std::unique_ptr<Plan> plan_;
  // Replaces `plan_` when the open round ends.
  std::unique_ptr<Plan> next_plan_;
  // The plan for a push that is not published yet, and the reservation to return to if that push is
  // discarded.
  std::unique_ptr<Plan> draft_plan_;
  Stepper::Needs needs_before_draft_;
  std::unique_ptr<Round> round_;
  // The workers of the last round before a restart. The next round waits briefly for them to
  // rejoin.
  std::vector<std::string> expected_back_;
  Changes changes_;
  // True if workers have been seen to change the model's weights outside the optimizer.
  bool workers_write_ = false;
  CountedRequests counted_{kRememberedRequests, environment_.memory};
  Seniority seniority_;
  Lineage lineage_;
};

}  // namespace gradwire::server
