// The first byte chooses a format. The rest is taken both as values and as bytes from the wire.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <vector>

#include "absl/log/check.h"
#include "common/codec/codec.h"
#include "hwy/targets.h"
#include "tests/fuzz/targets.h"

namespace gradwire::fuzz {
namespace {

using Bytes = std::vector<std::byte>;

constexpr double kInfinite = std::numeric_limits<double>::infinity();

template <typename Float>
std::byte* MemoryOf(std::vector<Float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

template <typename Float>
double LargestOf(std::span<const Float> values) {
  double largest = 0;
  for (const double value : values)
    largest = std::max(largest, std::isnan(value) ? kInfinite : std::abs(value));
  return largest;
}

// The server trusts the peak to tell it whether decoding gives finite values.
template <typename Float>
Bytes CheckDecoding(Format format, std::span<const std::byte> input) {
  size_t count = input.size();
  while (format.Bytes(count) > input.size()) --count;
  const Bytes wire(input.begin(), input.begin() + static_cast<ptrdiff_t>(format.Bytes(count)));
  std::vector<Float> values(count);
  const double peak = PeakMagnitude(format, wire.data(), count);
  if (!Decode(format, wire.data(), count, MemoryOf(values))) {
    CHECK(std::isinf(peak));
    return {};
  }
  const double largest = LargestOf<Float>(values);
  CHECK_EQ(std::isinf(peak), std::isinf(largest));
  CHECK(std::isinf(peak) || std::abs(peak - largest) <= largest * 0x1p-23 + 0x1p-149);
  std::ranges::replace_if(values, [](Float value) { return std::isnan(value); }, 0);
  return {MemoryOf(values), MemoryOf(values) + count * sizeof(Float)};
}

template <typename Float>
Bytes CheckEncoding(Format format, std::span<const std::byte> input) {
  std::vector<Float> values(input.size() / sizeof(Float));
  std::ranges::copy(input.first(values.size() * sizeof(Float)), MemoryOf(values));
  Bytes wire(format.Bytes(values.size()));
  if (!Encode(format, MemoryOf(values), values.size(), wire.data())) {
    CHECK_GT(LargestOf<Float>(values), std::numeric_limits<float>::max());
    return {};
  }
  std::vector<Float> decoded(values.size());
  CHECK(Decode(format, wire.data(), values.size(), MemoryOf(decoded)));
  const double precision = format.encoding == Encoding::kFp16 ? 0x1p-10 : 0x1p-7;
  for (size_t first = 0; first < values.size(); first += kBlockElements) {
    const size_t end = std::min(first + kBlockElements, values.size());
    double scale = 0;
    for (size_t i = first; i < end; ++i) {
      if (std::isfinite(values[i])) scale = std::max<double>(scale, std::abs(values[i]));
    }
    for (size_t i = first; i < end; ++i) {
      CHECK_EQ(std::isfinite(decoded[i]), std::isfinite(values[i])) << values[i];
      if (!std::isfinite(values[i])) continue;
      CHECK_LE(std::abs(double{decoded[i]} - values[i]), scale * precision + 0x1p-126) << values[i];
    }
  }
  return wire;
}

template <typename Float>
std::array<Bytes, 2> CheckBothWays(Format format, std::span<const std::byte> input) {
  return {CheckDecoding<Float>(format, input), CheckEncoding<Float>(format, input)};
}

}  // namespace

void Codecs(std::string_view input) {
  if (input.empty()) return;
  constexpr std::array kEncodings = {Encoding::kFp16, Encoding::kBf16, Encoding::kInt8};
  const auto choice = static_cast<uint8_t>(input[0]);
  const bool wide = choice % 2 == 1;
  const Format format{wide ? DataType::kFloat64 : DataType::kFloat32, kEncodings[choice % 3]};
  const auto check = [&](int64_t instruction_set) {
    hwy::SetSupportedTargetsForTest(instruction_set);
    const std::span<const std::byte> rest = std::as_bytes(std::span(input)).subspan(1);
    return wide ? CheckBothWays<double>(format, rest) : CheckBothWays<float>(format, rest);
  };
  static const std::vector<int64_t> kSets = hwy::SupportedAndGeneratedTargets();
  const std::array<Bytes, 2> on_another = check(kSets[choice / 6 % kSets.size()]);
  CHECK(on_another == check(0)) << "two instruction sets gave different bits";
}

}  // namespace gradwire::fuzz
