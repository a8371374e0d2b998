// Drives the aggregator through its interface alone, with no other part of the server.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>

#include <memory>
#include <string>
#include <vector>

#include "server/aggregator/torch_aggregator.h"

namespace gradwire::server {

// The server's SIMD kernel, which the stand-alone build lacks.
#ifdef HAS_CODEC
inline constexpr decltype(&WeightedSum) kSimdSum = WeightedSum;
inline constexpr decltype(&TrimmedMean) kSimdTrimmedMean = TrimmedMean;
#else
inline constexpr decltype(&WeightedSum) kSimdSum = nullptr;
inline constexpr decltype(&TrimmedMean) kSimdTrimmedMean = nullptr;
#endif

inline std::byte* BytesOf(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data_ptr());
}

// As it would travel, with a different scale in neighbouring blocks.
inline at::Tensor EncodeForWire(const at::Tensor& values, Encoding encoding) {
  if (encoding == Encoding::kNone) return values;
  if (encoding == Encoding::kBf16) return values.to(at::kBFloat16);
  std::vector<at::Tensor> parts;
  for (const at::Tensor& block : values.split(kBlockElements)) {
    const bool to_bytes = encoding == Encoding::kInt8;
    const double scale = parts.size() % 4 == 0 ? (to_bytes ? 1 : 0.25) : (to_bytes ? -1 : 4);
    parts.push_back(at::full({1}, scale, at::kFloat).view(at::kByte));
    parts.push_back(block.div(scale).to(to_bytes ? at::kChar : at::kHalf).view(at::kByte));
  }
  return at::cat(parts);
}

// Measures and clips if `clip_norm` is above 0, applies, and commits.
inline void RunPass(Pass& pass, double clip_norm = 0) {
  double scale = 1;
  if (clip_norm > 0) {
    for (size_t slice = 0; slice < pass.slice_count(); ++slice) pass.Measure(slice);
    scale = std::min(1.0, clip_norm / (pass.GradientNorm() + 1e-6));
  }
  // Backwards, since slices must not depend on their order.
  for (size_t slice = pass.slice_count(); slice-- > 0;) pass.Apply(slice, scale, nullptr);
  pass.Commit();
}

// Flat host tensors that an optimizer steps. Tensor i is in group i modulo the number of groups.
class SteppedModel {
 public:
  SteppedModel(Aggregator& aggregator, std::vector<at::Tensor> weights, DataType dtype,
               Training training)
      : weights_(std::move(weights)),
        training_(std::move(training)),
        optimizer_(aggregator.NewOptimizer()) {
    std::vector<Parameter> parameters;
    specs_.reserve(weights_.size());
    for (size_t i = 0; i < weights_.size(); ++i) {
      const auto elements = static_cast<uint64_t>(weights_[i].numel());
      specs_.push_back({std::to_string(i), dtype, {elements}});
      parameters.push_back(
          {&specs_[i], elements, i % training_.groups.size(), BytesOf(weights_[i])});
      next_.push_back(weights_[i].clone());
    }
    optimizer_->Prepare(parameters, training_);
  }

  const std::vector<at::Tensor>& weights() const { return weights_; }

  // One list of terms for each tensor. The pass fills the new weights.
  std::unique_ptr<Pass> StartStep(const std::vector<std::vector<Term>>& terms,
                                  std::optional<double> divisor) {
    std::vector<Reduction> reductions;
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].empty()) continue;
      std::swap(weights_[i], next_[i]);
      reductions.push_back({.terms = terms[i],
                            .elements = specs_[i].shape[0],
                            .dtype = specs_[i].dtype,
                            .output = BytesOf(weights_[i]),
                            .divisor = divisor,
                            .parameter = i,
                            .current = BytesOf(next_[i])});
    }
    return optimizer_->Step(std::move(reductions), training_);
  }

 private:
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> next_;
  std::vector<TensorSpec> specs_;
  const Training training_;
  const std::unique_ptr<Optimizer> optimizer_;
};

}  // namespace gradwire::server
