#include "client/bench/workload.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"

namespace gradwire::bench {
namespace {

struct Specs : std::vector<TensorSpec> {
  void Add(const std::string& name, Shape shape) {
    push_back({name, DataType::kFloat32, std::move(shape)});
  }
  void AddLayer(const std::string& name, Shape weight, uint64_t bias) {
    Add(name + ".weight", std::move(weight));
    Add(name + ".bias", {bias});
  }
};

Specs Mlp() {
  Specs specs;
  specs.AddLayer("fc0", {256, 4}, 256);
  specs.AddLayer("fc1", {256, 256}, 256);
  specs.AddLayer("fc2", {2, 256}, 2);
  return specs;
}

// 10,000 tiny tensors, which show what each tensor costs apart from its bytes.
Specs Experts() {
  Specs specs;
  for (int expert = 0; expert < 5000; ++expert)
    specs.AddLayer(absl::StrCat("layers.", expert / 100, ".experts.", expert % 100), {16, 4}, 16);
  return specs;
}

Specs ResNet50() {
  Specs specs;
  const auto convolution = [&](const std::string& name, uint64_t out, uint64_t in,
                               uint64_t kernel) {
    specs.Add(name + ".conv", {out, in, kernel, kernel});
    specs.AddLayer(name + ".bn", {out}, out);
  };
  convolution("stem", 64, 3, 7);
  constexpr std::array kBlocks = {3, 4, 6, 3};
  uint64_t channels = 64;
  for (size_t stage = 0; stage < kBlocks.size(); ++stage) {
    const uint64_t width = 64 << stage;
    for (int block = 0; block < kBlocks[stage]; ++block) {
      const std::string name = absl::StrCat("layer", stage + 1, ".", block);
      convolution(name + ".a", width, channels, 1);
      convolution(name + ".b", width, width, 3);
      convolution(name + ".c", 4 * width, width, 1);
      if (block == 0) convolution(name + ".down", 4 * width, channels, 1);
      channels = 4 * width;
    }
  }
  specs.AddLayer("fc", {1000, channels}, 1000);
  return specs;
}

Specs Gpt2() {
  constexpr uint64_t kWidth = 768;
  Specs specs;
  specs.Add("wte.weight", {50257, kWidth});
  specs.Add("wpe.weight", {1024, kWidth});
  for (int layer = 0; layer < 12; ++layer) {
    const std::string name = absl::StrCat("h.", layer);
    specs.AddLayer(name + ".ln_1", {kWidth}, kWidth);
    specs.AddLayer(name + ".ln_2", {kWidth}, kWidth);
    specs.AddLayer(name + ".attn.qkv", {kWidth, 3 * kWidth}, 3 * kWidth);
    specs.AddLayer(name + ".attn.out", {kWidth, kWidth}, kWidth);
    specs.AddLayer(name + ".mlp.up", {kWidth, 4 * kWidth}, 4 * kWidth);
    specs.AddLayer(name + ".mlp.down", {4 * kWidth, kWidth}, kWidth);
  }
  specs.AddLayer("ln_f", {kWidth}, kWidth);
  return specs;
}

uint64_t ElementsOf(const TensorSpec& spec) {
  return std::accumulate(spec.shape.begin(), spec.shape.end(), uint64_t{1}, std::multiplies());
}

// Returns a value in [-1, 1) that depends only on the arguments (SplitMix64), so that one process
// can recompute what every worker sent.
float RandomValue(uint64_t seed, uint64_t index) {
  uint64_t bits = ((seed << 40) + index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return static_cast<float>(static_cast<int64_t>(bits) >> 40) * 0x1p-23F;
}

}  // namespace

std::vector<TensorSpec> SpecsOf(std::string_view model) {
  if (model == "experts") return Experts();
  return model == "mlp" ? Mlp() : model == "gpt2" ? Gpt2() : ResNet50();
}

uint64_t BytesOf(std::span<const TensorSpec> specs) {
  uint64_t bytes = 0;
  for (const TensorSpec& spec : specs) bytes += ElementsOf(spec) * sizeof(float);
  return bytes;
}

Tensors::Tensors(std::span<const TensorSpec> specs, uint64_t seed) {
  uint64_t index = 0;
  for (const TensorSpec& spec : specs) {
    std::vector<float>& values = values_.emplace_back(ElementsOf(spec));
    for (float& value : values) value = RandomValue(seed, index++);
    views_.push_back(MutableView(spec.name, spec.shape, values));
  }
}

uint32_t Tensors::Checksum() const {
  absl::crc32c_t checksum{0};
  for (const MutableTensorView& view : views_) {
    checksum = absl::ExtendCrc32c(
        checksum, {reinterpret_cast<const char*>(view.bytes.data()), view.bytes.size()});
  }
  return static_cast<uint32_t>(checksum);
}

absl::Status Tensors::CheckTrained(std::span<const uint32_t> rounds, Encoding compression) const {
  // shares[w] is the total multiple of worker w's gradient that was subtracted from the weights.
  std::vector<double> shares(rounds.empty() ? 0 : std::ranges::max(rounds));
  for (size_t worker = 0; worker < shares.size(); ++worker) {
    double velocity = 0;
    for (const uint32_t size : rounds) {
      velocity = kMomentum * velocity + (worker < size ? 1.0 / size : 0);
      shares[worker] += kLearningRate * velocity;
    }
  }
  // The tolerance allows half a unit in the last place for each rounding: one in float32 at every
  // step, and one on the wire in each direction.
  const double wire = compression == Encoding::kFp16   ? 0x1p-11
                      : compression == Encoding::kBf16 ? 0x1p-8
                                                       : 0;
  const double relative = 2 * wire + 0x1p-24 * static_cast<double>(rounds.size() + 16);
  // INT8's rounding error is proportional to a block's largest value. The gradients' error does not
  // add up over the steps, because error feedback carries it into the next gradient.
  const double largest = 1 + std::reduce(shares.begin(), shares.end());
  const double absolute = compression == Encoding::kInt8 ? (largest + 2 * kLearningRate) / 254 : 0;
  uint64_t index = 0;
  // Top-k holds most of the movement back, so the weights need only be nearer than at the start.
  double gained = 0;
  for (size_t tensor = 0; tensor < values_.size(); ++tensor) {
    for (const float value : values_[tensor]) {
      double expected = RandomValue(0, index);
      double magnitude = 1;
      for (size_t worker = 0; worker < shares.size(); ++worker) {
        const double moved = shares[worker] * RandomValue(worker + 1, index);
        expected -= moved;
        magnitude += std::abs(moved);
      }
      gained += std::abs(RandomValue(0, index++) - expected) - std::abs(value - expected);
      if (compression == Encoding::kTopK) continue;
      if (std::abs(value - expected) <= relative * magnitude + absolute) continue;
      return absl::DataLossError(absl::StrCat("wrong weights: ", views_[tensor].spec.name,
                                              " holds ", value, ", but ", expected,
                                              " was expected"));
    }
  }
  if (compression == Encoding::kTopK && !(gained > 0))
    return absl::DataLossError("wrong weights: they have not moved towards the expected ones");
  return absl::OkStatus();
}

}  // namespace gradwire::bench
