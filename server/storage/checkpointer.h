#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/reduce/reducers.h"
#include "server/storage/checkpoint_folder.h"

namespace gradwire::server {

// Decides when each model is saved, and saves it on threads of its own. Thread-safe.
class Checkpointer final : public Keeper {
 public:
  struct Schedule {
    // 0: never by that measure.
    Seconds interval;
    uint64_t rounds;
  };

  Checkpointer(CheckpointFolder folder, Schedule schedule, Environment& environment,
               ModelStore& models, Reducers& reducers);

  // Before the server listens.
  absl::Status RestoreAll();
  // Starts the saves that are due. Call it often.
  void Tick();
  // Once nothing changes any more: saves what is left, and notes that nothing was lost.
  absl::Status Finish();

  Future<absl::StatusOr<SavedModel>> Save(const std::string& model) override;
  void Describe(ModelStatus& status) const override;

 private:
  // What the disk holds under one name.
  struct Disk {
    // Of no model, if its id is empty.
    SavedModel saved;
    uint64_t revision = 0;
    uint64_t rounds = 0;
    // Of the last attempt.
    Time time;
    absl::Status failure;
  };
  struct Entry {
    Turns turns;
    // Written in the turn, and under the mutex.
    Disk disk;
  };
  using EntryPtr = std::shared_ptr<Entry>;

  EntryPtr EntryOf(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsDue(const Disk& disk, const std::shared_ptr<Model>& model, Time now);
  std::vector<std::string> Names() const;
  absl::Status Restore(CheckpointFolder::Found& found);
  Detached SaveInTurn(std::string name, EntryPtr entry,
                      Promise<absl::StatusOr<SavedModel>> promise);
  Task<absl::Status> BringUpToDate(const std::string& name, Disk& disk);

  CheckpointFolder folder_;
  const Schedule schedule_;
  Environment& environment_;
  ModelStore& models_;
  Reducers& reducers_;
  // The model that RestoreAll failed on. What memory holds of it must never replace its
  // checkpoints.
  std::string half_restored_;
  mutable absl::Mutex mutex_;
  std::map<std::string, EntryPtr> entries_ ABSL_GUARDED_BY(mutex_);
  // Several, so that a large model's checkpoint does not hold up a small one's push.
  ThreadPool threads_{4};
};

}  // namespace gradwire::server
