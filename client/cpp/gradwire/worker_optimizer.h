// WorkerOptimizer, which trains a model with an optimizer that the server lacks: the server
// combines the gradients, and each worker takes the step itself. Get one from
// Client::NewWorkerOptimizer.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gradwire/optimizer.h"

namespace gradwire {

// The caller's own optimizer. No two of these functions run at the same time.
struct WorkerAlgorithm {
  // Updates the weights with the combined gradients, which have their parameters' names. It
  // must multiply them by `scale`, which is below 1 if Training::clip_norm applies.
  std::function<void(std::span<const Tensor> gradients, double scale)> step;
  // Returns the optimizer's state, under any names that do not start with "value/". It is called on
  // another thread, and the views must stay valid until the next `step` or `load`.
  std::function<std::vector<TensorView>()> state;
  // Replaces the optimizer's state with what `state` returned on some worker. It may be empty.
  std::function<absl::Status(std::span<const Tensor> state)> load;
};

// The workers hold the newest weights and state. When the server needs them, for a checkpoint or
// for a worker that joins, one worker sends them from a background thread. So change the weights
// only in WorkerAlgorithm::step. Not thread-safe.
class WorkerOptimizer {
 public:
  WorkerOptimizer(WorkerOptimizer&&) noexcept;
  WorkerOptimizer& operator=(WorkerOptimizer&&) noexcept;
  // Makes sure that the server has this worker's steps, and leaves the model.
  ~WorkerOptimizer();

  // Sends `gradients` and the model's buffers, and takes the step on their mean. A worker that has
  // fallen behind, or whose weights differ from the others', loads their weights and state. Of the
  // options, only `weight`, `metrics` and `schedule` are used.
  absl::StatusOr<StepResult> Step(std::span<const TensorView> gradients,
                                  const StepOptions& options = {});

  // Describes the version that this worker holds, with its step count and schedule.
  const ModelInfo& model() const;
  // Returns the names of the model's members as the server last reported them, in sorted order.
  std::vector<std::string> members() const;

 private:
  friend class Client;
  class State;

  explicit WorkerOptimizer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
