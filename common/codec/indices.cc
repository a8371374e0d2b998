#include "common/codec/indices.h"

#include <algorithm>
#include <array>

#include "common/codec/numbers.h"

namespace gradwire {
namespace {

// Each group of this many gaps gets its own code, so that crowded stretches take fewer bits.
constexpr size_t kGapsInGroup = 256;

}  // namespace

void PackIndices(std::span<const uint64_t> indices, uint64_t first, std::string& out) {
  std::array<uint64_t, kGapsInGroup> gaps;
  while (!indices.empty()) {
    const size_t count = std::min(indices.size(), gaps.size());
    for (size_t i = 0; i < count; ++i) {
      gaps[i] = indices[i] - first;
      first = indices[i] + 1;
    }
    PackNumbers(std::span(gaps).first(count), out);
    indices = indices.subspan(count);
  }
}

bool UnpackIndices(std::span<const std::byte>& in, uint64_t first, uint64_t stop,
                   std::span<uint64_t> indices) {
  first = std::min(first, stop);
  while (!indices.empty()) {
    const std::span<uint64_t> group = indices.first(std::min(indices.size(), kGapsInGroup));
    if (!UnpackNumbers(in, group)) return false;
    for (uint64_t& gap_then_index : group) {
      if (gap_then_index >= stop - first) return false;
      gap_then_index += first;
      first = gap_then_index + 1;
    }
    indices = indices.subspan(group.size());
  }
  return true;
}

}  // namespace gradwire
