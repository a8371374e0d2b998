#include "common/codec/sparse_step.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/codec/codec.h"
#include "common/codec/delta_stream.h"
#include "common/codec/largest.h"

namespace gradwire {
namespace {

// With about 13 bits for each, that is under a thirty-fifth of a block of float32.
constexpr size_t kChangesPerBlock = 64;
// Three quarters of a block's changes keep at least this many bits of their difference, and every
// change keeps this many bits of its new value's mantissa.
constexpr int kKeptBits = 2;

constexpr int MantissaBits(DataType dtype) {
  return dtype == DataType::kFloat64   ? 52
         : dtype == DataType::kFloat32 ? 23
         : dtype == DataType::kFloat16 ? 10
                                       : 7;
}

template <typename Word>
using Block = std::array<Word, kBlockElements>;

template <typename Word>
void RankChanges(DataType dtype, const Block<Word>& before, const Block<Word>& wanted,
                 BlockRanks& ranks) {
  using Real = std::conditional_t<sizeof(Word) == sizeof(double), double, float>;
  Block<Real> from;
  Block<Real> to;
  if constexpr (sizeof(Word) == sizeof(Real)) {
    from = std::bit_cast<Block<Real>>(before);
    to = std::bit_cast<Block<Real>>(wanted);
  } else {
    ToFloats(dtype, std::as_bytes(std::span(before)).data(), from.size(), from.data());
    ToFloats(dtype, std::as_bytes(std::span(wanted)).data(), to.size(), to.data());
  }
  for (size_t i = 0; i < ranks.size(); ++i) {
    // The lowest bit keeps a change that is too small for a float32 from looking like none.
    const int32_t rank = RankOf(static_cast<float>(to[i] - from[i])) | 1;
    ranks[i] = rank & -static_cast<int32_t>(before[i] != wanted[i]);
  }
}

// Makes the chosen changes to `words`, each by a multiple of one power of two.
template <typename Word>
void MakeChanges(DataType dtype, std::span<const uint16_t> chosen, const Block<Word>& wanted,
                 Block<Word>& words) {
  constexpr auto kMagnitude = static_cast<Word>(static_cast<Word>(-1) >> 1);
  const Word infinity = kMagnitude >> MantissaBits(dtype) << MantissaBits(dtype);
  const auto is_finite = [&](Word word) { return (word & kMagnitude) < infinity; };
  std::array<uint8_t, 65> widths{};
  for (const uint16_t i : chosen) {
    const auto up = static_cast<Word>(wanted[i] - words[i]);
    ++widths[std::bit_width(std::min(up, static_cast<Word>(-up)))];
  }
  int width = 0;
  for (size_t narrower = widths[0]; narrower <= chosen.size() / 4;) narrower += widths[++width];
  const auto step =
      static_cast<Word>(Word{1} << std::max(0, std::min(width, MantissaBits(dtype)) - kKeptBits));
  for (const uint16_t i : chosen) {
    const auto difference = static_cast<Word>((wanted[i] - words[i] + step / 2) & -step);
    auto rounded = static_cast<Word>(words[i] + difference);
    // Rounding may have passed zero or the largest finite value. Both lead to NaNs.
    if (!is_finite(rounded))
      rounded =
          static_cast<Word>((wanted[i] & kMagnitude) < step ? rounded + step : rounded - step);
    words[i] = is_finite(wanted[i]) ? rounded : wanted[i];
  }
}

}  // namespace

void KeepLargestChanges(DataType dtype, const std::byte* before, std::byte* wanted,
                        uint64_t count) {
  const uint64_t bytes = count * SizeOf(dtype);
  WithWord(dtype, [&]<typename Word>(Word) {
    if constexpr (sizeof(Word) > 1) {
      Block<Word> words;
      Block<Word> targets;
      BlockRanks ranks;
      BlockOffsets offsets;
      for (uint64_t at = 0; at < bytes; at += sizeof words) {
        const size_t size = std::min<uint64_t>(sizeof words, bytes - at);
        if (size < sizeof words) words = targets = {};
        std::memcpy(words.data(), before + at, size);
        std::memcpy(targets.data(), wanted + at, size);
        RankChanges(RealType(dtype), words, targets, ranks);
        const std::span<const uint16_t> chosen = ChooseLargest<kChangesPerBlock>(ranks, offsets);
        if (chosen.empty()) continue;
        MakeChanges(RealType(dtype), chosen, targets, words);
        std::memcpy(wanted + at, words.data(), size);
      }
    }
  });
}

}  // namespace gradwire
