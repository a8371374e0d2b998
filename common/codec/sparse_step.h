// Holds back most of an optimizer step's changes, so that the delta between two versions is small.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/tensor.h"

namespace gradwire {

// A tensor with no more elements than this publishes all its changes. It would have too many for a
// delta anyway.
inline constexpr uint64_t kLargestPublishedWhole = 256;

// `wanted` and `before` are `count` elements of a float or complex tensor, from the start of a
// block. In each block, the few that differ most are rounded to values that a delta from `before`
// can state in few bits. The others are set back to `before`. No finite value becomes non-finite.
void KeepLargestChanges(DataType dtype, const std::byte* before, std::byte* wanted, uint64_t count);

}  // namespace gradwire
