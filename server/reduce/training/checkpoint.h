// The state of a model that survives a restart, and the interface through which it is saved.
// Trainer produces checkpoints, and server/storage implements CheckpointStore.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/server_status.h"
#include "server/reduce/round/answer.h"
#include "server/reduce/round/roster.h"
#include "server/reduce/round/saved_round.h"
#include "server/reduce/tensor_list.h"
#include "server/reduce/training/lineage.h"
#include "server/weights/model.h"

namespace gradwire::server {

// Everything that is saved of one model.
struct Checkpoint {
  Model::Saved model;
  TensorList weights;
  TensorList optimizer;
  std::optional<Training> training;
  // Settings that were due to replace `training` when the open round ended.
  std::optional<Training> next_training;
  std::vector<RecordPtr> history;
  CountedRequests::Saved counted;
  // True if workers have been seen to change the model's weights outside the optimizer.
  bool workers_write = false;
  // The open round. It is set only in the final checkpoint of a clean shutdown.
  std::optional<SavedRound> round;
  Evictions evictions;
  Lineage lineage;
};

// The parameters of a rollback. RollbackRequest in admin.proto explains them.
struct RollbackOrder {
  std::string model;
  uint64_t version = 0;
  RequestId request;
  Metadata metadata;
  bool verify_only = false;
};

// Writes models' checkpoints to the disk.
class CheckpointStore {
 public:
  // Writes a checkpoint of a state that the model is about to have. While a Writer exists, no other
  // checkpoint of that model is written.
  using Writer = std::function<Future<absl::Status>(Checkpoint)>;

  virtual ~CheckpointStore() = default;
  // Call this before locking the model's state mutex. Every other checkpoint also takes the store's
  // lock first and the state mutex second, so the opposite order could deadlock.
  virtual Future<absl::StatusOr<Writer>> OpenWriter(const std::string& model) = 0;

  // Brings the disk up to date with the named model. If the server has no such model, the saved one
  // is removed.
  virtual Future<absl::StatusOr<SavedModel>> Save(const std::string& model) = 0;
  // Describes the model's checkpoints, oldest first and one for each version.
  virtual Future<absl::StatusOr<std::vector<KeptCheckpoint>>> List(const std::string& model) = 0;
  // Takes a model back to one of them, and returns its new version.
  virtual Future<absl::StatusOr<ModelInfo>> Rollback(RollbackOrder order) = 0;
  // Fills in the model's saved version and its age, and the error of its last save if that failed.
  virtual void Describe(ModelStatus& status) const = 0;
};

}  // namespace gradwire::server
