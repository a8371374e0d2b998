// LocalSteps, for DiLoCo and federated averaging: each worker trains by itself, and now and then
// the server steps an outer optimizer on how far the workers have moved. Get one from
// Client::NewLocalSteps. docs/slow-links.md explains fragments and the delay.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/optimizer.h"

namespace gradwire {

// Options for Client::NewLocalSteps.
struct LocalStepsOptions {
  // The outer optimizer. If `outer.training.fragments` is set, each sync sends one fragment.
  OptimizerOptions outer;
  // If not 0, a sync runs in the background, and its result is mixed into the weights, half and
  // half, after this many calls to NoteStep. With top-k the weights become the run's instead, plus
  // the progress that this worker has not sent.
  uint32_t delay = 0;
};

// Keeps a copy of the weights as the run has them. "The weights" below are the tensors that were
// passed to Client::NewLocalSteps, which the caller trains. Not thread-safe.
class LocalSteps {
 public:
  LocalSteps(LocalSteps&&) noexcept;
  LocalSteps& operator=(LocalSteps&&) noexcept;
  // Waits for a sync that is under way, and leaves the model.
  ~LocalSteps();

  // Sends the next fragment's drift, which is the run's weights minus this worker's, and the
  // buffers. With a delay it returns Outcome::kAccepted at once, after settling the previous sync.
  absl::StatusOr<StepResult> Sync(const StepOptions& options = {});
  // Call this after each step of the inner optimizer. It settles a sync whose delay is over.
  absl::Status NoteStep();
  // Waits for the sync that is under way, if any, and mixes its result into the weights.
  absl::Status Settle();
  // Overwrites the weights with the run's newest version.
  absl::Status Pull();

  // Returns the result of the last sync that has been settled.
  const std::optional<StepResult>& last_result() const;
  // Returns the run's step count. Each fragment's sync is a step, even while it is under way.
  uint64_t steps() const;
  // Returns the names of the model's members as the server last reported them, in sorted order.
  std::vector<std::string> members() const;

 private:
  friend class Client;
  class State;

  explicit LocalSteps(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
