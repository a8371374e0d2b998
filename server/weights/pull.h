// Decides which version and which tensors a Weights.Pull call sends. The RPC layer does the waiting
// and the sending.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/runtime/download.h"
#include "server/weights/model_store.h"

namespace gradwire::server {

// The parameters of a pull, as in PullRequest in weights.proto.
struct PullOrder {
  // The version to send. If unset, the newest.
  std::optional<Version> version;
  // The version that the caller already holds.
  std::optional<Version> have;
  // The tensors to send. If empty, all of them.
  std::vector<std::string> names;
  // The version from which the caller can take deltas.
  std::optional<Version> base;
};

// What to send in reply to a pull.
struct Pulled {
  ModelInfo model;
  // Unset if the caller already holds this version.
  std::optional<BundleView> tensors;
  // The version that `tensors` belong to.
  SnapshotPtr snapshot;
  // Not null if the caller can take deltas, and the model may have some.
  std::shared_ptr<DeltaLog> deltas;
};

// Resolves `order` against a model. Fails if the version is not kept or a tensor does not exist.
absl::StatusOr<Pulled> Pull(const ModelStore::Found& found, const PullOrder& order);

}  // namespace gradwire::server
