#include "common/codec/largest.h"

#include <algorithm>

namespace gradwire {
namespace {

// Counting goes by runs of this length, which the compiler turns into SIMD code.
constexpr size_t kRun = 16;

size_t CountFrom(std::span<const int32_t> ranks, int32_t least) {
  std::array<int32_t, kRun> counts{};
  for (size_t at = 0; at < ranks.size(); at += kRun) {
    for (size_t i = 0; i < kRun; ++i) counts[i] += ranks[at + i] >= least ? 1 : 0;
  }
  int32_t count = 0;
  for (const int32_t each : counts) count += each;
  return count;
}

// Returns a threshold that `count` of the ranks reach, or 0 if fewer are positive. As few more
// reach it as is possible with no bits below `last_bit`. Unlike a sort, this hardly branches.
int32_t FindThreshold(std::span<const int32_t> ranks, size_t count, int last_bit) {
  int32_t threshold = 0;
  for (int bit = 30; bit >= last_bit; --bit) {
    const int32_t trial = threshold | int32_t{1} << bit;
    const size_t reached = CountFrom(ranks, trial);
    if (reached == count) return trial;
    threshold = reached > count ? trial : threshold;
  }
  return threshold;
}

}  // namespace

template <size_t kCount>
std::span<const uint16_t> ChooseLargest(const BlockRanks& ranks, BlockOffsets& offsets) {
  // Seen as a matrix, the block has a peak in each column. What kCount of those reach, at least
  // kCount elements reach, and seldom many more.
  std::array<int32_t, 2 * kCount> peaks{};
  for (size_t at = 0; at < ranks.size(); at += peaks.size()) {
    for (size_t i = 0; i < peaks.size(); ++i) peaks[i] = std::max(peaks[i], ranks[at + i]);
  }
  const int32_t least = std::max(1, FindThreshold(peaks, kCount, /*last_bit=*/19));
  size_t count = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < ranks.size(); ++i) {
    offsets[count] = static_cast<uint16_t>(i);
    count += ranks[i] >= least ? 1 : 0;
  }
  if (count <= kCount) return std::span(offsets).first(count);

  BlockRanks memory;
  const std::span candidates = std::span(memory).first((count + kRun - 1) / kRun * kRun);
  std::ranges::fill(candidates.last(kRun), 0);
  for (size_t i = 0; i < count; ++i) candidates[i] = ranks[offsets[i]];
  const int32_t threshold = FindThreshold(candidates, kCount, /*last_bit=*/0);
  size_t ties = kCount - (threshold < INT32_MAX ? CountFrom(candidates, threshold + 1) : 0);
  size_t chosen = 0;
  for (size_t i = 0; i < count; ++i) {
    offsets[chosen] = offsets[i];
    chosen += candidates[i] > threshold ? 1 : 0;
    if (candidates[i] == threshold && ties > 0) {
      --ties;
      ++chosen;
    }
  }
  return std::span(offsets).first(chosen);
}

template std::span<const uint16_t> ChooseLargest<32>(const BlockRanks&, BlockOffsets&);
template std::span<const uint16_t> ChooseLargest<64>(const BlockRanks&, BlockOffsets&);

}  // namespace gradwire
