// Defines ModelStore, the registry of the server's models. The RPC handlers use it to find, push
// and delete models, and the checkpointer to restore them and to learn which have changed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "server/runtime/future.h"
#include "server/runtime/task.h"
#include "server/weights/model.h"

namespace gradwire::server {

// Holds the server's models by name. Thread-safe. Work on one model never blocks another.
class ModelStore {
 public:
  struct Limits {
    // The most models in the store (--max-models).
    size_t models;
    // The most tensors in one model (--max-tensors).
    size_t tensors;
  };

  ModelStore(Executor& executor, MemoryBudget& memory, Limits limits);

  // A model, and its newest version at the time of the lookup.
  struct Found {
    std::shared_ptr<Model> model;
    SnapshotPtr snapshot;
  };
  absl::StatusOr<Found> Find(std::string_view name) const;
  // Like Find, but without the snapshot, so that a long-lived caller keeps no version in memory.
  absl::StatusOr<std::shared_ptr<Model>> FindModel(std::string_view name) const;
  // Returns the models whose names sort after `after`, in name order.
  std::vector<Found> List(std::string_view after = "") const;
  // Raised when a model gets its first version.
  Signal& created() { return created_; }

  // Checks a push before its tensors are uploaded. Returns an error if the push is refused, its
  // result if that is already known (a repeat, or a failed compare-and-swap), or nullopt if the
  // upload should go ahead.
  absl::StatusOr<std::optional<PushResult>> PrecheckPush(const PushOrder& order) const;
  // Publishes `bundle` as a new version, creating the model if necessary. See Model::Push. The push
  // completes even if the caller drops the future.
  Future<absl::StatusOr<PushResult>> Push(PushOrder order, Bundle bundle, Reservation reservation,
                                          Model::Saver save = nullptr);
  // Called with the model's state mutex held. Returns true to cancel the model's deletion.
  using DeleteVeto = std::function<bool(const std::shared_ptr<Model>&)>;
  // Deletes a model, even if the caller drops the future. If `unless` returns true, the model stays
  // and the result is still OK.
  Future<absl::Status> Delete(std::string_view name, DeleteVeto unless = nullptr);

  // Returns the names of the models that have changed or been deleted since the last call.
  absl::flat_hash_set<std::string> TakeChanged();

  // Adds a model from a checkpoint. Call it only before the server starts to listen.
  absl::StatusOr<std::shared_ptr<Model>> Restore(const Model::Saved& saved, Bundle bundle,
                                                 Reservation reservation);

  // Frees memory for a waiting reservation. It drops all cached encodings and deltas and, if a push
  // or a step still waits, cuts off the readers of the oldest version that is no longer kept. Each
  // call cuts off at most one version, so call it repeatedly while `claimant` waits.
  void MakeRoom(Claimant claimant);

 private:
  Detached LockAndPush(PushOrder order, Bundle bundle, Reservation reservation, Model::Saver save,
                       Promise<absl::StatusOr<PushResult>> promise);
  Detached LockAndDelete(std::shared_ptr<Model> model, DeleteVeto unless,
                         Promise<absl::Status> promise);
  // Fails with WRONG_SHARD if the store holds the same model under a different shard name, or whole
  // instead of sharded, or the reverse.
  absl::Status CheckNoSibling(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Fails if a model called `name` could not be added.
  absl::Status CheckRoomFor(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Model>> FindOrAdd(const std::string& name);
  void Remove(const std::shared_ptr<Model>& model);

  Executor& executor_;
  MemoryBudget& memory_;
  const Limits limits_;
  Signal created_;
  absl::Mutex changed_mutex_;
  absl::flat_hash_set<std::string> changed_ ABSL_GUARDED_BY(changed_mutex_);

  mutable absl::Mutex mutex_;
  // A new model is listed here without any version until its first push is published.
  std::map<std::string, std::shared_ptr<Model>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  // Deleted models whose versions readers may still hold. MakeRoom can cut those readers off.
  std::vector<std::shared_ptr<Model>> deleted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
