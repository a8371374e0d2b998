// Optimizer, which trains a model whose optimizer runs on the server: workers send gradients and
// receive new weights. Get one from Client::NewOptimizer. For a torch::nn::Module, use
// TorchOptimizer in gradwire/torch.h.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/model.h"
#include "gradwire/tensor.h"
#include "gradwire/training.h"

namespace gradwire {

// Options for Client::NewOptimizer.
struct OptimizerOptions {
  Training training;
  // Decides what happens if the model is already configured. If true, `training` replaces the
  // server's settings. If false, the server's settings stay, and `training` must agree with them
  // except for the parameter groups' numeric values, such as learning rates.
  bool replace = false;
  // The encoding of the gradients, and also of the returned weights unless `reply_encoding` is set.
  // What INT8 or kTopK leaves out of a gradient is added to the next gradient (error feedback). For
  // the returned weights, kTopK sets Training::sparse_steps.
  Encoding compression = Encoding::kNone;
  std::optional<Encoding> reply_encoding;
  // Whether Step waits for its round to close, and which weights it receives.
  Reply reply = Reply::kWait;
  // These two have the same meaning as in PushOptions, and apply only if this worker creates the
  // model.
  Metadata metadata;
  uint32_t keep_versions = 0;
  // True if the gradients are the drifts of local steps, as with LocalSteps. kTopK then carries
  // only a part of its residual forward, because the next drift repeats much of what it left out.
  bool sends_drifts = false;
};

// Options for Optimizer::Step.
struct StepOptions {
  // This worker's weight in the mean, such as its number of examples. With 0, the worker takes part
  // in the round but sends no tensors.
  double weight = 1;
  // Values such as the loss. The round records the weighted mean of each.
  Metrics metrics;
  // New settings for each parameter group, which apply from this round on. Leave the groups'
  // `names` empty. An empty list changes nothing.
  std::vector<ParameterGroup> groups;
  // If set, overrides OptimizerOptions::reply for this step.
  std::optional<Reply> reply;
  // The state of the learning rate schedule that produced `groups`. The server stores it, and
  // workers that start later read it from Optimizer::schedule().
  Schedule schedule;
};

// Trains one model on the server, and keeps this worker's copy of the weights up to date. "The
// weights" below are the tensors that were passed to Client::NewOptimizer. Not thread-safe.
class Optimizer {
 public:
  Optimizer(Optimizer&&) noexcept;
  Optimizer& operator=(Optimizer&&) noexcept;
  // Leaves the model, so that no round waits for this worker. If this is the last worker training,
  // changes that the caller made to the weights after its last step are first saved to the server.
  ~Optimizer();

  // Sends `gradients` and the current values of the model's buffers (such as batch-norm
  // statistics), and overwrites the weights with the server's reply. Changes that the caller made
  // to the weights itself, such as clamping, are applied on the server before the step.
  //
  // A gradient may be sparse (see gradwire/rows.h). The reply then has only the rows that changed.
  //
  // A step that is not counted, such as a stale one, is not an error: check the result's `outcome`.
  // If the server has lost the model, Step fails and leaves the weights unchanged.
  absl::StatusOr<StepResult> Step(std::span<const TensorView> gradients,
                                  const StepOptions& options = {});
  // With overlap, these two let the exchange run while the gradients are still being computed.
  // BeginStep names the gradients that the next Step will get, in the order in which they become
  // final, and that Step's options, apart from its metrics. Offer copies one of them and sends it.
  // Several threads may call Offer at once. The copies take as much memory as the weights.
  //
  // The weights stay as they are until Step. If Step gets other values or options, it withdraws
  // what was sent and sends its own, so these calls never change a result. They save time only in
  // rounds where every worker makes them. BeginStep fails if a name is unknown or repeated.
  absl::Status BeginStep(std::span<const std::string> gradients, const StepOptions& options = {});
  void Offer(const TensorView& gradient);
  // Loads the newest version, uncompressed, into the weights. If they already hold it, waits up to
  // `wait` for a newer one. Returns false if nothing was loaded.
  absl::StatusOr<bool> Pull(Seconds wait = {});

  // Returns the server's optimizer state, with names such as "exp_avg/fc.weight". If the model has
  // changed since this worker last received it, the weights are updated too, so that the weights
  // and the state belong to the same step.
  absl::StatusOr<std::vector<Tensor>> FetchState();
  // Resumes from a checkpoint: replaces the server's weights with this worker's current weights,
  // its optimizer state with `state`, and its step count with `steps`. All workers may restore the
  // same checkpoint at the same time.
  //
  // If this worker has taken no step and others are already training, it loads the server's weights
  // instead. It then returns false, unless those weights and the step count equal its own.
  absl::StatusOr<bool> Restore(std::span<const TensorView> state, uint64_t steps);

  // These return the version, step count and schedule state of the weights that this worker holds.
  const Version& version() const;
  uint64_t steps() const;
  const Schedule& schedule() const;
  // Returns the settings that were in force on the server when this worker started.
  const Training& training() const;
  // Returns the names of the model's members as the server last reported them, in sorted order.
  std::vector<std::string> members() const;

 private:
  friend class Client;
  friend class LocalSteps;
  struct State;

  explicit Optimizer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
