// Fetches and replaces the server's optimizer state, and the weights that go with it, across all
// shards. Used by Optimizer and by Client's optimizer state methods.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "client/cpp/destination.h"
#include "client/cpp/shards.h"
#include "gradwire/client.h"

namespace gradwire::internal {

// Downloads the optimizer state. If `have` is set and the state belongs to a different version, the
// model's tensors are included too, named "value/NAME". `pushed_since` receives the response's
// field of that name.
absl::StatusOr<Snapshot> GetState(const Shards& shards, std::string_view model,
                                  const std::optional<Version>& have, bool* pushed_since = nullptr);

// Moves each "value/NAME" of `tensors` into the weight NAME. If there are any, they must match all
// the weights, or no weight is changed.
absl::Status TakeValues(std::vector<Tensor>& tensors, const Targets& weights);

// Returns the weights that other workers have changed outside the optimizer, as by clamping, since
// version `base`. Waits up to `wait` for a worker to send them. Empty if there are none.
absl::StatusOr<std::vector<Tensor>> GetWrites(const Shards& shards, std::string_view model,
                                              const Version& base, Seconds wait);

// A request to replace the server's optimizer state, its weights, or both.
struct RestoreOrder {
  v1::Restore fields;
  // If set, the restore is accepted only if this is the model's current version.
  std::optional<Version> expected;
  std::span<const TensorView> state;
  // The weights to publish, under their names in the model. Restore adds the "value/" prefix.
  std::span<const TensorView> values;
  bool retry = true;
};

struct Restored {
  PushResult result;
  // True if a starting or leaving worker was refused because another member is training.
  bool others_training = false;
};

// Sends `order` to the first shard, which decides whether to accept it, and then to the other
// shards if it did, or if it is a refresh. A refusal is not an error: `result.accepted` is then
// false.
absl::StatusOr<Restored> Restore(const Shards& shards, std::string_view model,
                                 const RestoreOrder& order);

}  // namespace gradwire::internal
