// The client for torch::Tensor and torch::nn::Module. Tensors may have any strides and be on any
// device; those that are contiguous and on the CPU are sent and filled where they lie.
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
class Optimizer;
}

namespace gradwire {

// Weights in one list that are the same view of the same memory are tied.
struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  bool is_buffer = false;
};
using NamedTensors = std::vector<NamedTensor>;

// Parameters, then buffers.
NamedTensors StateOf(const torch::nn::Module& module);

// Shares the tensor's memory.
at::Tensor ToTorch(const Tensor& tensor);

// Each is as its namesake in Client.
absl::StatusOr<PushResult> Push(const Client& client, std::string_view model,
                                const NamedTensors& tensors, const PushOptions& options = {});
absl::StatusOr<PushResult> PushOrLoad(const Client& client, std::string_view model,
                                      const NamedTensors& tensors, const PushOptions& options);
absl::StatusOr<std::optional<ModelInfo>> PullInto(const Client& client, std::string_view model,
                                                  const NamedTensors& tensors,
                                                  const PullOptions& options = {});
absl::StatusOr<Reduced> AllReduce(const Client& client, std::string_view group,
                                  const NamedTensors& tensors, const AllReduceOptions& options);

// Runs a torch::optim optimizer on the server: SGD, Adam, AdamW, RMSprop or Adagrad. The local one
// is never stepped. It supplies the settings, at every step, so schedulers work as before.
class TorchOptimizer {
 public:
  // `module` and `optimizer` must outlive this, and the module must stay on its device and keep
  // its type. Leave `options.training.groups` empty.
  static absl::StatusOr<TorchOptimizer> Create(const Client& client, std::string_view model,
                                               torch::nn::Module& module,
                                               torch::optim::Optimizer& optimizer,
                                               OptimizerOptions options);
  TorchOptimizer(TorchOptimizer&&) noexcept;
  TorchOptimizer& operator=(TorchOptimizer&&) noexcept;
  ~TorchOptimizer();

  // In place of `optimizer.step()`: sends each parameter's grad(), and loads the new weights.
  absl::StatusOr<StepResult> Step(StepOptions options = {});
  absl::StatusOr<bool> Pull(Seconds wait = {});

  const Version& version() const;
  uint64_t steps() const;
  std::vector<std::string> members() const;

 private:
  struct State;

  explicit TorchOptimizer(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire
