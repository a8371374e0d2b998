#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/runtime/future.h"
#include "server/runtime/task.h"
#include "server/weights/model.h"

namespace gradwire::server {

// The server's models by name. Thread-safe; work on one model never holds up another.
class ModelStore {
 public:
  struct Limits {
    size_t models;
    size_t tensors;
  };

  ModelStore(Executor& executor, MemoryBudget& memory, Limits limits);

  // The model, and its newest version at that moment.
  struct Found {
    std::shared_ptr<Model> model;
    SnapshotPtr snapshot;
  };
  absl::StatusOr<Found> Find(std::string_view name) const;
  // For a caller who stays long, and so should hold no version.
  absl::StatusOr<std::shared_ptr<Model>> FindModel(std::string_view name) const;
  // In name order, those whose names come after `after`.
  std::vector<Found> List(std::string_view after = "") const;
  // Raised when a model gets its first version.
  Signal& created() { return created_; }

  // Before the upload: a refusal, the answer if that is known already, or nothing.
  absl::StatusOr<std::optional<PushResult>> Screen(const PushOrder& order) const;
  // These go ahead even if the caller drops the future.
  Future<absl::StatusOr<PushResult>> Push(PushOrder order, Bundle bundle, Reservation reservation);
  Future<absl::Status> Delete(std::string_view name);

  // Before the server listens.
  absl::StatusOr<std::shared_ptr<Model>> Restore(const Model::Saved& saved, Bundle bundle,
                                                 Reservation reservation);

  // Frees what can be spared for `claimant`, a step at a time: call it while one waits.
  void MakeRoom(Claimant claimant);

 private:
  Detached PushInTurn(PushOrder order, Bundle bundle, Reservation reservation,
                      Promise<absl::StatusOr<PushResult>> promise);
  Detached DeleteInTurn(std::shared_ptr<Model> model, Promise<absl::Status> promise);
  absl::Status CheckNoSibling(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoomFor(std::string_view name) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::shared_ptr<Model>> FindOrAdd(const std::string& name);
  void Remove(const std::shared_ptr<Model>& model);

  Executor& executor_;
  MemoryBudget& memory_;
  const Limits limits_;
  Signal created_;
  mutable absl::Mutex mutex_;
  // A model is here with no version while its first push waits for the turn.
  std::map<std::string, std::shared_ptr<Model>, std::less<>> models_ ABSL_GUARDED_BY(mutex_);
  // Deleted, but readers may still hold their versions.
  std::vector<std::shared_ptr<Model>> deleted_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
