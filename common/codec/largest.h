// Chooses the largest elements of a block, for top-k tensors and for sparse steps.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "common/codec/format.h"

namespace gradwire {

// A *rank* is the bits of a float without its sign. Ranks are ordered as magnitudes are, and that
// of a NaN is the highest.
inline int32_t RankOf(float value) { return std::bit_cast<int32_t>(value) & INT32_MAX; }
inline constexpr int32_t kRankOfInfinity = 0x7f800000;

// A short block is padded with zeros.
using BlockRanks = std::array<int32_t, kBlockElements>;
using BlockOffsets = std::array<uint16_t, kBlockElements>;

// Returns the offsets of the kCount highest ranks, in rising order and in the memory of `offsets`.
// A rank of 0 is never chosen, and of equal ranks the first are. kCount is 32 or 64.
template <size_t kCount>
std::span<const uint16_t> ChooseLargest(const BlockRanks& ranks, BlockOffsets& offsets);

}  // namespace gradwire
