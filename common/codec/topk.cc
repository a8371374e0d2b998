#include "common/codec/topk.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/codec/codec.h"
#include "common/codec/largest.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

// With about 9.5 bits for each, that is under a hundredth of a block of float32.
constexpr size_t kEntriesPerBlock = 32;
// A block's step is the largest power of two that is at most its entries' mean magnitude, divided
// by 2 to this power. A worker can be coarse, because it sends its rounding error later.
constexpr int kFinenessOfWorkers = 0;
constexpr int kFinenessOfResults = 3;

// Builds one top-k tensor, a block at a time.
class TopKWriter {
 public:
  explicit TopKWriter(uint64_t count) : exponents_(BlocksOf(count), '\0') {}

  // Adds the entries of a block, whose finite `values` it replaces by the rounded ones.
  void AddBlock(uint64_t block, std::span<const uint16_t> offsets, std::span<double> values,
                int fineness) {
    double sum = 0;
    for (const double value : values) sum += std::abs(value);
    if (sum == 0) return;
    const double mean = sum / static_cast<double>(values.size());
    int exponent = std::clamp(std::ilogb(mean) - fineness, INT8_MIN + 2, INT8_MAX);
    const double step = std::ldexp(1.0, exponent);
    const double inverse = 1 / step;
    std::array<int32_t, kBlockElements> integers;
    uint32_t bits = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const double scaled = std::clamp<double>(values[i] * inverse, -INT16_MAX, INT16_MAX);
      integers[i] = static_cast<int32_t>(scaled + std::copysign(0.5, scaled));
      values[i] = integers[i] * step;
      bits |= integers[i];
    }
    if (bits == 0) return;
    const int zeros = std::min(std::countr_zero(bits), INT8_MAX - exponent);
    exponents_[block] = static_cast<char>(exponent + zeros);
    for (size_t i = 0; i < values.size(); ++i)
      integers_.Add(block * kBlockElements + offsets[i], integers[i] >> zeros);
  }

  std::string Finish(double unit) && {
    return std::move(exponents_) + std::move(integers_).Finish(std::bit_cast<uint64_t>(unit));
  }

 private:
  std::string exponents_;
  DeltaWriter integers_{DataType::kInt16};
};

std::string NotFinite(uint64_t count) {
  return TopKWriter(count).Finish(std::numeric_limits<double>::quiet_NaN());
}

}  // namespace

std::string PackTopK(DataType dtype, const std::byte* plain, uint64_t count, float* residual,
                     float decay) {
  TopKWriter writer(count);
  std::array<float, kBlockElements> sums;
  std::array<float, kBlockElements> earlier;
  BlockRanks ranks;
  BlockOffsets offsets;
  std::array<double, kEntriesPerBlock> values;
  for (uint64_t first = 0; first < count; first += kBlockElements) {
    const size_t size = std::min(kBlockElements, count - first);
    if (size < kBlockElements) sums = earlier = {};
    if (!ToFloats(dtype, plain + first * SizeOf(dtype), size, sums.data())) return NotFinite(count);
    std::memcpy(earlier.data(), residual + first, size * sizeof(float));
    for (size_t i = 0; i < kBlockElements; ++i) {
      sums[i] += decay * earlier[i];
      ranks[i] = RankOf(sums[i]);
    }
    const std::span<const uint16_t> chosen = ChooseLargest<kEntriesPerBlock>(ranks, offsets);
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (ranks[chosen[i]] >= kRankOfInfinity) return NotFinite(count);
      values[i] = sums[chosen[i]];
    }
    writer.AddBlock(first / kBlockElements, chosen, std::span(values).first(chosen.size()),
                    kFinenessOfWorkers);
    for (size_t i = 0; i < chosen.size(); ++i)
      sums[chosen[i]] = static_cast<float>(sums[chosen[i]] - values[i]);
    std::memcpy(residual + first, sums.data(), size * sizeof(float));
  }
  return std::move(writer).Finish(1);
}

std::string PackEntries(DataType dtype, std::span<const int64_t> indices, const std::byte* values,
                        uint64_t first, uint64_t count, double unit) {
  TopKWriter writer(count);
  BlockOffsets offsets;
  std::array<float, kBlockElements> floats;
  std::array<double, kBlockElements> scaled;
  while (!indices.empty()) {
    const uint64_t block = (indices[0] - first) / kBlockElements;
    size_t size = 0;
    for (; size < indices.size() && (indices[size] - first) / kBlockElements == block; ++size)
      offsets[size] = (indices[size] - first) % kBlockElements;
    if (!ToFloats(dtype, values, size, floats.data())) return NotFinite(count);
    for (size_t i = 0; i < size; ++i) {
      scaled[i] = floats[i] / unit;
      if (!std::isfinite(scaled[i])) return NotFinite(count);
    }
    writer.AddBlock(block, std::span(offsets).first(size), std::span(scaled).first(size),
                    kFinenessOfResults);
    indices = indices.subspan(size);
    values += size * SizeOf(dtype);
  }
  return std::move(writer).Finish(unit);
}

TopKReader::TopKReader(DataType dtype, uint64_t count, ByteSpan packed)
    : dtype_(dtype),
      exponents_(packed.first(std::min<uint64_t>(packed.size(), BlocksOf(count)))),
      integers_(DataType::kInt16, count * sizeof(int16_t), packed.subspan(exponents_.size())) {}

absl::Status TopKReader::Read(Visit visit) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto unit = std::bit_cast<double>(integers_.checksum());
  if (!std::isfinite(unit)) peak_ = kInfinity;
  std::array<uint64_t, kBlockElements> indices;
  std::array<float, kBlockElements> floats;
  std::array<std::byte, kBlockElements * sizeof(double)> values;
  for (size_t block = 0; block < exponents_.size(); ++block) {
    const double step = std::ldexp(unit, std::to_integer<int8_t>(exponents_[block]));
    size_t size = 0;
    integers_.ReadUpTo((block + 1) * kBlockElements, [&](uint64_t index, uint64_t integer) {
      const double value = static_cast<int16_t>(integer) * step;
      const bool fits = std::abs(value) <= std::numeric_limits<float>::max();
      peak_ = fits ? std::max(peak_, std::abs(value)) : kInfinity;
      indices[size] = index;
      floats[size++] = fits ? static_cast<float>(value) : 0;
    });
    if (!FromFloats(dtype_, floats.data(), size, values.data())) peak_ = kInfinity;
    if (size > 0) visit(std::span(indices).first(size), values.data());
  }
  return integers_.status();
}

absl::Status ExpandTopK(DataType dtype, uint64_t count, ByteSpan packed, std::byte* plain) {
  const size_t size = SizeOf(dtype);
  uint64_t filled = 0;
  const auto zero_up_to = [&](uint64_t stop) {
    if (stop > filled) std::memset(plain + filled * size, 0, (stop - filled) * size);
    filled = stop;
  };
  TopKReader reader(dtype, count, packed);
  absl::Status status =
      reader.Read([&](std::span<const uint64_t> indices, const std::byte* values) {
        zero_up_to(indices.back() + 1);
        WithWord(dtype, [&]<typename Word>(Word) {
          for (size_t i = 0; i < indices.size(); ++i)
            std::memcpy(plain + indices[i] * sizeof(Word), values + i * sizeof(Word), sizeof(Word));
        });
      });
  zero_up_to(count);
  if (!status.ok() || std::isfinite(reader.peak())) return status;
  return MakeError(Reason::kInvalidTensor, "has a value that is not finite");
}

}  // namespace gradwire
