#include "server/aggregator/torch_aggregator.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <unordered_map>

#include "server/aggregator/device.h"
#include "server/aggregator/named_state.h"
#include "server/aggregator/parameter_state.h"
#include "server/aggregator/torch_pass.h"
#include "server/aggregator/writes.h"

namespace gradwire::server {
namespace {

// The host memory that ATen uses for a tensor's metadata, even if its elements are on a GPU.
constexpr uint64_t kBytesPerTensor = 512;

class TorchOptimizer final : public Optimizer {
 public:
  explicit TorchOptimizer(Device& device) : device_(device) {}

  ~TorchOptimizer() override {
    if (states_.empty()) return;
    states_.clear();
    device_.ReleaseUnusedMemory();
  }

  uint64_t HostBytes(std::span<const Parameter> parameters,
                     const Training& training) const override {
    uint64_t bytes = 0;
    for (const Parameter& parameter : parameters) {
      const size_t tensors = CountStateTensors(device_, parameter, training, Find(parameter)) +
                             (training.clip_norm > 0 ? 1 : 0);
      const uint64_t each = parameter.elements * SizeOf(SumType(parameter.spec->dtype));
      bytes += tensors * (kBytesPerTensor + (device_.id().is_cpu() ? each : 0));
    }
    return bytes;
  }

  void Prepare(std::span<const Parameter> parameters, const Training& training) override {
    // A model that does not fit has taken nearly all of the GPU's free memory by the time it fails.
    auto release = c10::make_scope_exit([&] { device_.ReleaseUnusedMemory(); });
    std::vector<ParameterState> states;
    device_.Run([&](DeviceStream& stream) {
      for (const Parameter& parameter : parameters) {
        states.push_back(NewState(device_, parameter, training, Find(parameter)));
      }
      // Load the master weights only after every allocation has succeeded, because loading
      // overwrites tensors that are shared with the earlier state.
      for (size_t i = 0; i < parameters.size(); ++i) {
        const at::Tensor& master = states[i].master;
        const ParameterState* earlier = Find(parameters[i]);
        const bool up_to_date =
            !parameters[i].reload && earlier != nullptr && earlier->master.is_same(master);
        if (master.defined() && !up_to_date) LoadMaster(device_, stream, parameters[i], master);
        const auto is_same = [](const at::Tensor& a, const at::Tensor& b) { return a.is_same(b); };
        if (up_to_date && std::ranges::equal(earlier->slots, states[i].slots, is_same))
          states[i].peaks = earlier->peaks;
      }
    });
    release.release();
    by_name_.clear();
    states_ = std::move(states);
    for (const ParameterState& state : states_) by_name_[state.name] = &state;
  }

  std::unique_ptr<Pass> Step(std::vector<Reduction> reductions, const Training& training) override {
    return NewTorchPass(device_, std::move(reductions), states_, training);
  }

  void NoteWrite(size_t parameter, DataType dtype, const std::byte* current,
                 const std::byte* before) override {
    states_[parameter].peaks = {};
    const at::Tensor& master = states_[parameter].master;
    if (!master.defined()) return;
    device_.Run([&](DeviceStream& stream) {
      ReconcileMaster(device_, stream, dtype, current, master, before);
    });
  }

  TensorList State(std::span<const Parameter> parameters, const Training& training) override {
    return NameState(device_, parameters, training, states_);
  }

  void CheckState(std::span<const Parameter> parameters, const Training& training,
                  const TensorList& tensors) const override {
    CheckNamedState(parameters, training, tensors);
  }

  void SetState(std::span<const Parameter> parameters, const Training& training,
                const TensorList& tensors) override {
    LoadNamedState(device_, parameters, training, tensors, states_);
  }

 private:
  const ParameterState* Find(const Parameter& parameter) const {
    const auto found = by_name_.find(parameter.spec->name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  Device& device_;
  std::vector<ParameterState> states_;
  std::unordered_map<std::string_view, const ParameterState*> by_name_;
};

class TorchAggregator final : public Aggregator {
 public:
  explicit TorchAggregator(AggregatorOptions options) : device_(std::move(options)) {}

  std::unique_ptr<Optimizer> NewOptimizer() override {
    return std::make_unique<TorchOptimizer>(device_);
  }
  std::unique_ptr<Pass> Combine(std::vector<Reduction> reductions) override {
    return NewTorchPass(device_, std::move(reductions), {}, no_training_);
  }
  void MergeWrites(const Reduction& writes) override { MergeWritesOnHost(writes); }
  uint64_t slice_elements() const override { return device_.slice_elements(); }
  std::string device() const override { return device_.id().str(); }
  std::optional<GpuMemory> gpu_memory() const override { return device_.gpu_memory(); }

 private:
  Device device_;
  const Training no_training_;
};

}  // namespace

std::unique_ptr<Aggregator> NewTorchAggregator(AggregatorOptions options) {
  return std::make_unique<TorchAggregator>(std::move(options));
}

}  // namespace gradwire::server
