// Defines CheckpointFolder, which manages the checkpoints under models/ in the state folder.
// Checkpointer decides when to call it. docs/state-format.md describes the layout.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/reduce/training/checkpoint.h"
#include "server/storage/checkpoint_weights.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

// Stores a numbered series of checkpoints for each model. Even if a call fails or the power is cut
// at any point, the newest checkpoint is complete, and no older than the last one that Add
// returned. Calls for the same model must not run concurrently.
class CheckpointFolder {
 public:
  struct Found {
    Checkpoint checkpoint;
    Path path;
    // The model's epoch, if the server stopped cleanly and so published no later version. If unset,
    // later version numbers may have been used, and the model needs a new epoch.
    std::optional<std::string> epoch;
  };

  // `root` is the state folder. Each model retains at most `keep` checkpoints.
  CheckpointFolder(FileSystem& files, const Path& root, size_t keep);

  // Returns the names of the models on disk. Also deletes the leftovers of interrupted removals.
  absl::StatusOr<std::vector<std::string>> ListModels();
  // Returns the model's newest undamaged checkpoint, or nullopt if it has no checkpoints. Moves any
  // newer, damaged ones to damaged/, and removes the clean-stop mark. If all are damaged, fails and
  // leaves them in place.
  absl::StatusOr<std::optional<Found>> Open(const std::string& model);

  // Describes the model's checkpoints, oldest first. It leaves out any that cannot be described,
  // and all but the newest of each version.
  absl::StatusOr<std::vector<KeptCheckpoint>> Describe(const std::string& model);
  // Reads and verifies the newest checkpoint of a version. Returns nullopt if there is none.
  absl::StatusOr<std::optional<Checkpoint>> Read(const std::string& model, uint64_t version);

  // Durably writes a new checkpoint, removes those beyond `keep`, and returns the new path.
  // `weights`, unless it is null, describes the model's newest checkpoint, and is kept up to date.
  // Unchanged weights are then not written again.
  absl::StatusOr<Path> Add(Checkpoint checkpoint, StoredWeights* weights = nullptr);
  // Records that no version was published after `checkpoint`, so the model can keep its `epoch`.
  absl::Status MarkCleanStop(const Path& checkpoint, const std::string& epoch);
  // Removes all of a model's checkpoints. Succeeds if there are none.
  absl::Status Remove(const std::string& model);

 private:
  // Returns the paths of the model's checkpoints, oldest first.
  absl::StatusOr<std::vector<Path>> List(const std::string& model);
  // Removes the checkpoints that ChooseSurplus picks. `paths` are all the model's, oldest first.
  void Thin(const std::vector<Path>& paths, uint64_t newest_version, const Lineage& lineage);
  // Removes a folder atomically.
  absl::Status Discard(const Path& path);
  // Deletes the unfinished folders that a crash left in `folder`.
  absl::Status RemoveLeftovers(const Path& folder);
  // Moves a damaged checkpoint to damaged/.
  absl::Status SetAside(const Path& checkpoint);
  // Prunes damaged/: removes this model's oldest entries, and all entries of deleted models.
  absl::Status MakeRoomForDamaged(const std::string& model);
  // Removes the model's clean-stop mark. Returns the mark's epoch if the mark names `checkpoint`.
  absl::StatusOr<std::optional<std::string>> TakeCleanStop(const Path& checkpoint);

  FileSystem& files_;
  const Path root_;
  const Path models_;
  const size_t keep_;
};

}  // namespace gradwire::server
