// Defines Model, which holds one model's versions and publishes new ones. ModelStore owns the
// models and applies pushes to them. The Trainer in server/reduce publishes the results of rounds.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/runtime/async_mutex.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/request_log.h"
#include "server/runtime/task.h"
#include "server/weights/delta_log.h"
#include "server/weights/readers.h"
#include "server/weights/snapshot.h"

namespace gradwire::server {

// How far training has progressed: the optimizer's step count, and the position of the learning
// rate schedule.
struct TrainingPosition {
  uint64_t steps = 0;
  Schedule schedule;
};

// The parameters of a push, without its tensors. See PushHeader in weights.proto.
struct PushOrder {
  std::string model;
  std::optional<Version> expected;
  Metadata metadata;
  bool partial = false;
  uint32_t keep_versions = 0;
  RequestId request;
  // If unset, the model keeps its position.
  std::optional<TrainingPosition> position;
  // If not 0, the new version's number. It must be higher than the current one.
  uint64_t number = 0;
  // For a rollback, the number of the version whose weights these are. It starts a new epoch.
  std::optional<uint64_t> goes_back_to;
};

// Returns the MODEL_NOT_FOUND error for `name`.
absl::Status ModelNotFound(std::string_view name);

// A named series of immutable versions, of which the newest few are kept. Any thread may read a
// model. Code that changes it must hold its state mutex.
//
// The model's memory account has a floor, which is memory that the budget always keeps available.
// The floor covers the kept versions and the versions that training rounds will add.
class Model : public std::enable_shared_from_this<Model> {
 public:
  // Lets the model's trainer follow pushes and deletion. Its methods run with the state mutex held.
  class Observer {
   public:
    // Raises the model's floor for the new version, given that each later round adds `round_bytes`
    // of new tensors. Fails if that does not fit.
    using Reserve = absl::FunctionRef<absl::Status(uint64_t round_bytes)>;

    virtual ~Observer() = default;
    // Returns the number for a push that follows version `current`. OnDraft is called next.
    virtual uint64_t NumberAfter(uint64_t current) = 0;
    // Called before a push is saved or published. Reserves the memory needed to train `next`, or
    // returns an error to refuse the push. After a success, either OnDiscard or OnPush follows.
    virtual absl::Status OnDraft(const Snapshot& next, Reserve reserve) = 0;
    // Called if the drafted push could not be saved, and so will not be published.
    virtual void OnDiscard() = 0;
    // Called after `next` is published. `pushed` lists the tensors that the push sent.
    virtual void OnPush(const SnapshotPtr& next, const Layout& pushed) = 0;
    virtual void OnDelete() = 0;
  };

  // What a checkpoint holds of a model, apart from its tensors. Only the newest version is saved.
  struct Saved {
    ModelInfo info;
    // See Snapshot::pushed_at.
    uint64_t pushed_at = 0;
    // How many versions the model keeps.
    size_t keep = 1;
    // Recent pushes and their answers, for recognizing retries.
    RequestLog<ModelInfo>::Saved pushes;
    uint64_t revision = 0;
  };

  // A change that has been accepted, but is not yet visible to readers.
  struct Pending {
    std::shared_ptr<Model> model;
    Saved saved;
    SnapshotPtr snapshot;
    // The tensors that the push sent. Null if the change makes no new version.
    std::shared_ptr<const Layout> pushed;
  };
  // Writes a pending change to disk. If that fails, the change is not made. With a null Saver, the
  // change is made without being written.
  using Saver = std::function<Task<absl::Status>(const Pending&)>;

  // `on_change` is called whenever revision() changes, possibly with the model's locks held.
  Model(std::string name, Executor& executor, MemoryBudget& memory, Waker on_change);

  const std::string& name() const { return name_; }
  AsyncMutex& state_mutex() { return state_mutex_; }
  Account& account() { return *account_; }
  // Raised by every new version, and by deletion.
  Signal& changed() { return changed_; }
  Readers& readers() { return readers_; }

  // Returns a number that changes whenever anything that a checkpoint holds changes. Revisions are
  // unique across all models in the process.
  uint64_t revision() const { return revision_; }

  // Returns the newest version, or null before the first push and after deletion.
  SnapshotPtr current() const;
  // Returns `version`, or null if it is not among the kept versions.
  SnapshotPtr FindKept(const Version& version) const;
  // Returns a push's result if it does not depend on the tensors: the push repeats an earlier one,
  // or its compare-and-swap has failed. Returns nullopt if the push should go ahead.
  absl::StatusOr<std::optional<PushResult>> ResultWithoutUpload(const PushOrder& order) const;

  // A retired version is no longer kept, but stays in memory because readers still hold it. Returns
  // the rank of the oldest retired version, or nullopt if there is none. Ranks are comparable
  // across models, and a lower rank was retired earlier.
  std::optional<uint64_t> OldestRetired();
  // Returns the numbers of the oldest retired versions, at most kMaxKeptVersions of them.
  std::vector<uint64_t> RetiredNumbers() const;
  // Fails the readers of the oldest retired version with READER_TOO_SLOW, to free its memory.
  void CutOffOldestRetired();
  // Frees the newest version's cache of encoded chunks.
  void DropEncodings();

  // Returns the recent changes of the tensors, or null if none are known.
  std::shared_ptr<DeltaLog> delta_log() const;
  // Frees the log. Readers then get whole tensors until they hold the newest version.
  void DropDeltaLog();
  // Records that `worker` can take deltas from version `base`, or with 0 that it has no version
  // yet. The model finds its deltas only for a while after that, so that other models do not pay
  // for it.
  void ExpectDeltaReader(const std::string& worker, uint64_t base);

  // The caller of each public method below must hold the state mutex.

  bool deleted() const { return deleted_; }
  void SetObserver(std::weak_ptr<Observer> observer) { observer_ = std::move(observer); }
  // Checks a push, writes it to disk with `save`, and then publishes it. `reservation` covers the
  // memory of `bundle`, and BytesToExpand for its deltas. Fails if the model would have more than
  // `max_tensors` tensors.
  Task<absl::StatusOr<PushResult>> Push(const PushOrder& order, Bundle bundle,
                                        Reservation reservation, size_t max_tensors,
                                        const Saver& save);
  // Sets the floor to cover the versions that rounds will make, each with `round_bytes` of new
  // tensors.
  absl::Status ReserveForRounds(uint64_t round_bytes);
  // Returns the version that a round will produce, without publishing it. The caller must still
  // fill its bundle. `own_bytes` is the size of the tensors that the round replaces. If `schedule`
  // is null, the model's schedule is carried over.
  SnapshotPtr DraftStep(std::vector<Buffer> tensors, uint64_t own_bytes,
                        const Schedule* schedule) const;
  // Adds a finished version to the delta log, just before it is published. `sent` is the bundle of
  // a push that had deltas. It never fails. Await it on the executor.
  Task<absl::Status> LogChanges(const Snapshot& next, const Bundle* sent = nullptr);
  // Makes a drafted version the newest.
  void PublishStep(const SnapshotPtr& next);
  // Applies a push that has no tensors: records the order's training position and request id,
  // without making a new version.
  Task<absl::Status> UpdatePosition(const PushOrder& order, const Saver& save);
  // Publishes the current weights again under the higher version `number`, and raises the step
  // count to at least `steps`. A shard uses this to catch up with the others.
  void Renumber(uint64_t number, uint64_t steps);
  void Delete();
  // Starts a new revision. Call it when checkpointed state outside this class has changed.
  void NoteChange();
  Saved Save() const;
  // Loads a checkpoint's contents into a new model, at startup.
  absl::Status Restore(const Saved& saved, Bundle bundle, Reservation reservation);

 private:
  // The versions that can be pulled, oldest first.
  using Kept = std::deque<SnapshotPtr>;
  struct Retired {
    uint64_t rank;
    uint64_t number;
    std::weak_ptr<SharedBundle> bundle;
  };

  // A memory floor, in bytes.
  struct Floor {
    // The memory that the kept versions occupy.
    uint64_t held = 0;
    // `held`, plus headroom for the versions that rounds will add.
    uint64_t total = 0;
  };

  Kept kept() const;
  // Gives `next` the following version number, and updates its counts and its list of kept
  // versions.
  SnapshotPtr Draft(Snapshot next, size_t keep) const;
  // Returns the versions that will be kept once `next` is published.
  Kept KeptAfter(const SnapshotPtr& next) const;
  absl::StatusOr<Pending> DraftPush(const PushOrder& order, Bundle bundle, size_t max_tensors);
  Pending PendingFor(SnapshotPtr snapshot, size_t keep);
  // Writes `pending` with `save`, if that is not null. The saved request log includes `request`, so
  // that a retry is recognized after a restart.
  Task<absl::Status> SaveAhead(Pending& pending, const RequestId& request, const Saver& save) const;
  static Floor FloorFor(const Kept& kept, size_t keep, uint64_t round_bytes);
  absl::Status SetFloor(Floor floor);
  // Sets the floor for these arguments. On success, also stores `keep` and `round_bytes`.
  absl::Status SetFloor(const Kept& kept, size_t keep, uint64_t round_bytes);
  // Replaces the kept versions, records `request` and notifies the watchers. If `revision` is 0, a
  // new revision is allocated.
  void Install(Kept kept, const RequestId& request = {}, uint64_t revision = 0);

  const std::string name_;
  Executor& executor_;
  MemoryBudget& memory_;
  const std::shared_ptr<Account> account_;
  const Waker on_change_;
  AsyncMutex state_mutex_;
  Signal changed_;
  Readers readers_;
  std::atomic<uint64_t> revision_ = 0;

  // These four are guarded by the state mutex.
  std::weak_ptr<Observer> observer_;
  size_t keep_ = 1;
  uint64_t round_bytes_ = 0;
  bool deleted_ = false;

  mutable absl::Mutex mutex_;
  Kept kept_ ABSL_GUARDED_BY(mutex_);
  std::deque<Retired> retired_ ABSL_GUARDED_BY(mutex_);
  RequestLog<ModelInfo> pushes_ ABSL_GUARDED_BY(mutex_);
  // The highest version number whose deltas a reader may want. 0 until there has been a reader.
  uint64_t deltas_wanted_until_ ABSL_GUARDED_BY(mutex_) = 0;

  // The log has its own lock, because a floor that needs its memory may be set under any other.
  mutable absl::Mutex log_mutex_;
  std::shared_ptr<DeltaLog> delta_log_ ABSL_GUARDED_BY(log_mutex_);
  const Signal::Subscription floor_shortages_ =
      memory_.floor_shortage().Subscribe([this] { DropDeltaLog(); });
};

}  // namespace gradwire::server
