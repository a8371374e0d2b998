// The benchmark's models, their random values, and the weights that training must arrive at.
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

// "mlp", "resnet50" or "gpt2".
std::vector<TensorSpec> SpecsOf(std::string_view model);
uint64_t BytesOf(std::span<const TensorSpec> specs);

// A model's float32 tensors, uniform in [-1, 1). Seed 0 is the first weights, and seed r + 1 the
// gradient that worker r sends at every step.
class Tensors {
 public:
  Tensors(std::span<const TensorSpec> specs, uint64_t seed);

  const std::vector<MutableTensorView>& targets() const { return views_; }
  std::vector<TensorView> sources() const { return {views_.begin(), views_.end()}; }
  uint32_t Checksum() const;

  // Against the closed form of SGD with momentum, after rounds that had workers 0 to n - 1 for
  // each n in `rounds`.
  absl::Status CheckTrained(std::span<const uint32_t> rounds, Encoding compression) const;

 private:
  std::vector<std::vector<float>> values_;
  std::vector<MutableTensorView> views_;
};

}  // namespace gradwire::bench
