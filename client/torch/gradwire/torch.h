// The Gradwire client for LibTorch. It adapts gradwire/client.h to torch::Tensor, torch::nn::Module
// and torch::optim. Tensors may have any strides and be on any device. Contiguous CPU tensors are
// sent and filled in place, and others go through a copy in host memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/client.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace gradwire {

// A tensor with the name that the server knows it by. If two weights in one list are the same view
// of the same memory, they are treated as tied and their bytes are sent once.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  // True for a tensor that the optimizer does not step, such as batch-norm statistics.
  bool is_buffer = false;
};
using NamedTensors = std::vector<NamedTensor>;

// Returns the module's parameters followed by its buffers. They share the module's memory.
NamedTensors StateOf(const torch::nn::Module& module);

// Returns `tensors` with the floating-point ones converted to `dtype` on their own device, for
// Push. Tied tensors stay tied.
NamedTensors CastFloats(const NamedTensors& tensors, at::ScalarType dtype);

// Returns a torch tensor that shares `tensor`'s memory and keeps it alive.
at::Tensor ToTorch(const Tensor& tensor);

// The next four functions behave like the Client methods of the same names.
absl::StatusOr<PushResult> Push(const Client& client, std::string_view model,
                                const NamedTensors& tensors, const PushOptions& options = {});
absl::StatusOr<PushResult> PushOrLoad(const Client& client, std::string_view model,
                                      const NamedTensors& tensors, const PushOptions& options);
// PullInto also converts floating-point values to the types of `tensors`. Tensors that are tied
// here may be untied on the server, provided that their values there are equal.
absl::StatusOr<std::optional<ModelInfo>> PullInto(const Client& client, std::string_view model,
                                                  const NamedTensors& tensors,
                                                  const PullOptions& options = {});
// AllReduce skips undefined tensors, such as missing gradients, so they count as zero.
absl::StatusOr<Reduced> AllReduce(const Client& client, std::string_view group,
                                  const NamedTensors& tensors, const AllReduceOptions& options);

// Runs a torch::optim optimizer on the server: SGD, Adam, AdamW, RMSprop or Adagrad. The local
// optimizer is never stepped. Its settings are sent with every step, so learning rate schedulers
// work as usual. Not thread-safe.
//
// To resume from a checkpoint, torch::load both the module and the optimizer, either both before
// Create or both after it.
class TorchOptimizer {
 public:
  // Starts training `model`: creates it on the server from `module` or, if it exists, loads it into
  // `module`. `module` and `optimizer` must outlive the result, and the module must not change its
  // device or dtype. Leave `options.training.groups` empty: the groups come from `optimizer`.
  static absl::StatusOr<TorchOptimizer> Create(const Client& client, std::string_view model,
                                               torch::nn::Module& module,
                                               torch::optim::Optimizer& optimizer,
                                               OptimizerOptions options);
  TorchOptimizer(TorchOptimizer&&) noexcept;
  TorchOptimizer& operator=(TorchOptimizer&&) noexcept;
  ~TorchOptimizer();

  // Call this instead of `optimizer.step()`. It sends each parameter's grad(), and loads the new
  // weights into the module. A step that is not counted is not an error: check the `outcome`.
  absl::StatusOr<StepResult> Step(StepOptions options = {});
  // Loads the newest version into the module. If the module already holds it, waits up to `wait`
  // for a newer one. Returns false if nothing was loaded.
  absl::StatusOr<bool> Pull(Seconds wait = {});
  // Copies the server's optimizer state into the local optimizer, and the weights of the same step
  // into the module. Call this before torch::save.
  absl::Status FetchState();
  // Registers the scheduler that drives the optimizer, which LibTorch gives no way to discover. Its
  // step count is then kept in sync with the training run after a restart or a late start.
  // `scheduler` must stay alive for as long as Step is called.
  void Follow(torch::optim::LRScheduler& scheduler);

  // These return the version and the step count of the weights that the module holds.
  const Version& version() const;
  uint64_t steps() const;
  // Returns the names of the model's members as the server last reported them, in sorted order.
  std::vector<std::string> members() const;

 private:
  struct State;

  explicit TorchOptimizer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
