// Subscription, which keeps a sampler's weights up to date with hardly a pause. Get one from
// Client::Subscribe. docs/samplers.md is the guide.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "gradwire/model.h"

namespace gradwire {

// Fetches each new version of a model on a background thread, as deltas where it can. The weights
// change only during Update. Not thread-safe.
class Subscription {
 public:
  Subscription(Subscription&&) noexcept;
  Subscription& operator=(Subscription&&) noexcept;
  ~Subscription();

  // Writes the newest version that has been fetched into the weights, and returns the version that
  // they then hold. If none has been fetched, waits up to `wait` for one. If the weights hold no
  // version yet, waits for the model to exist, for at least ClientOptions::retry_timeout.
  absl::StatusOr<Version> Update(Seconds wait = {});

  // Describes the version that the weights hold. Unset until the model exists and has been loaded.
  const std::optional<ModelInfo>& model() const;

 private:
  friend class Client;
  class State;

  explicit Subscription(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
