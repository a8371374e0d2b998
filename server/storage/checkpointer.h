// Defines Checkpointer, which keeps the models on disk up to date. The server calls RestoreAll at
// startup, Tick periodically, and Finish at shutdown. The RPC handlers use it as a CheckpointStore.
// The methods that list checkpoints and roll back are defined in checkpointer_rollback.cc.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "server/reduce/reducers.h"
#include "server/runtime/usage_counter.h"
#include "server/storage/checkpoint_folder.h"

namespace gradwire::server {

// Decides when each model is saved, and saves it on the checkpointer's own threads. Thread-safe.
class Checkpointer final : public CheckpointStore {
 public:
  Checkpointer(CheckpointFolder folder, Environment& environment, ModelStore& models,
               Reducers& reducers);

  // Loads every model from its newest undamaged checkpoint. Call it before the server listens.
  absl::Status RestoreAll();
  // Starts the saves that are due. Call it often.
  void Tick();
  // Saves all unsaved changes, and marks each model's checkpoint as a clean stop. Blocks until that
  // is done. Call it at shutdown, once the models can no longer change.
  absl::Status Finish();

  Future<absl::StatusOr<SavedModel>> Save(const std::string& model) override;
  Future<absl::StatusOr<Writer>> OpenWriter(const std::string& model) override;
  Future<absl::StatusOr<std::vector<KeptCheckpoint>>> List(const std::string& model) override;
  Future<absl::StatusOr<ModelInfo>> Rollback(RollbackOrder order) override;
  void Describe(ModelStatus& status) const override;

 private:
  // What the disk holds under one model name.
  struct DiskState {
    // The newest checkpoint. Its model id is empty if nothing is saved.
    SavedModel saved;
    // The model's revision and its last round's number, as of that checkpoint.
    uint64_t revision = 0;
    uint64_t rounds = 0;
    // The time and the result of the last attempt to save.
    Time time;
    absl::Status failure;
    // When `saved` was written, or loaded at startup.
    Time saved_at;
    // It is empty after a restart, so the first checkpoint is then written whole.
    StoredWeights weights;
  };
  // The checkpointer's state for one model name.
  struct Entry {
    // Serializes the disk operations for this name.
    AsyncMutex mutex;
    // Writing this requires both `mutex` and Checkpointer::mutex_. Reading it requires either.
    DiskState disk;
    // Counts the saves that are running or waiting.
    UsageCounter saves;
  };
  using EntryPtr = std::shared_ptr<Entry>;

  // Exclusive access to one model's checkpoints. A Writer owns one for as long as it lives.
  struct Hold {
    std::string name;
    EntryPtr entry;
    AsyncMutex::Guard guard;
  };

  const EntryPtr& EntryOf(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the model's entry. While the result lives, the model counts as being saved, and its
  // entry is not erased.
  EntryPtr BeginSave(const std::string& name) ABSL_LOCKS_EXCLUDED(mutex_);
  // Starts a save of the model if one is due. Returns whether the next Tick must check it again.
  bool SaveIfDue(const std::string& name, Time now);
  bool IsDue(const DiskState& disk, const std::shared_ptr<Model>& model, Time now);
  // Has a shard's part saved at the same versions as the other shards save theirs.
  void WatchShard(const std::string& name);
  void SaveIfCommon(const Model& model);
  // Returns the names of all models, including deleted ones that may still be on disk.
  std::vector<std::string> Names() const;
  absl::Status Restore(CheckpointFolder::Found& found);
  // Reads a checkpoint's weights into memory from `room`.
  static absl::StatusOr<Bundle> ReadWeights(const Checkpoint& checkpoint,
                                            std::shared_ptr<const Layout> layout,
                                            Reservation& room);
  // Runs `work` on the checkpointer's threads, with exclusive access to the model's checkpoints.
  template <typename Result, typename Function>
  Future<absl::StatusOr<Result>> WithHold(const std::string& name, Function work);
  Task<absl::StatusOr<ModelInfo>> RollBackHeld(std::shared_ptr<Hold> hold, RollbackOrder order);
  // Returns a Writer that keeps `hold` for as long as it lives.
  Writer WriterFor(std::shared_ptr<Hold> hold);
  // These two coroutines implement Save and OpenWriter.
  Detached LockAndSave(std::string name, EntryPtr entry,
                       Promise<absl::StatusOr<SavedModel>> promise);
  Detached LockAndOpen(std::string name, Promise<absl::StatusOr<Writer>> promise);
  // Implements a Writer: saves a change before it is applied to the model in memory.
  Detached WriteAhead(std::shared_ptr<Hold> hold, Checkpoint checkpoint,
                      Promise<absl::Status> promise);
  // Saves the model if it has changed, or removes its checkpoints if it is deleted. Updates `disk`.
  Task<absl::Status> BringUpToDate(const std::string& name, DiskState& disk);
  // Writes `checkpoint` and updates `disk`. First removes the checkpoints of any earlier model that
  // had the same name.
  absl::Status Write(const std::string& name, Checkpoint checkpoint, DiskState& disk);
  // Stores the result of a save in `entry`. `failure` is OK, or the error that callers and the
  // model's status report.
  void NoteAttempt(const std::string& name, Entry& entry, DiskState disk,
                   const absl::Status& failure);

  CheckpointFolder folder_;
  Environment& environment_;
  ModelStore& models_;
  Reducers& reducers_;
  // The name of the model that RestoreAll failed on, if any. Its state in memory is incomplete, and
  // must never replace its checkpoints.
  std::string half_restored_;
  mutable absl::Mutex mutex_;
  std::map<std::string, EntryPtr> entries_ ABSL_GUARDED_BY(mutex_);
  // The models whose checkpoints may be out of date. Tick checks only these and the newly changed
  // ones, so an idle model costs no time.
  absl::flat_hash_set<std::string> unsaved_ ABSL_GUARDED_BY(mutex_);

  // There are several threads, so that a large model's checkpoint does not delay a small one's
  // push.
  ThreadPool threads_{4};
  // A subscription to the versions of each shard's part. Only Tick uses the map.
  std::map<std::string, std::pair<std::weak_ptr<Model>, Signal::Subscription>> watched_shards_;
};

}  // namespace gradwire::server
