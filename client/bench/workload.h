// The models that `gradwire bench` transfers, their pseudo-random values, and a check that training
// produced the right weights.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "gradwire/tensor.h"
#include "gradwire/training.h"

namespace gradwire::bench {

inline constexpr double kLearningRate = 0.01;
inline constexpr double kMomentum = 0.9;

// Returns the tensor specs of "mlp", "experts", "resnet50" or "gpt2".
std::vector<TensorSpec> SpecsOf(std::string_view model);
uint64_t BytesOf(std::span<const TensorSpec> specs);

// A model's float32 tensors, filled with values that are uniform in [-1, 1). Seed 0 gives the
// initial weights, and seed r + 1 gives the gradient that worker r sends at every step.
class Tensors {
 public:
  Tensors(std::span<const TensorSpec> specs, uint64_t seed);

  // Views of the tensors, for receiving into (targets) and for sending (sources).
  const std::vector<MutableTensorView>& targets() const { return views_; }
  std::vector<TensorView> sources() const { return {views_.begin(), views_.end()}; }
  uint32_t Checksum() const;

  // Checks these tensors against the closed-form result of SGD with momentum. `rounds` holds the
  // number of workers in each round: a round of n had workers 0 to n - 1.
  absl::Status CheckTrained(std::span<const uint32_t> rounds, Encoding compression) const;

 private:
  std::vector<std::vector<float>> values_;
  std::vector<MutableTensorView> views_;
};

}  // namespace gradwire::bench
