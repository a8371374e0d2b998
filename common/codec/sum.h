// Decodes and combines several tensors in one pass over memory, with SIMD kernels chosen for the
// processor at run time.
#pragma once

#include <cstddef>
#include <span>

#include "common/codec/format.h"

namespace gradwire {

// Floats in any format but plain float64. `wire` is at the start of a unit, and needs no alignment.
struct Addend {
  const std::byte* wire = nullptr;
  Format format;
  float weight = 1;
  // If not null, the squares of the addend's values, without its weight, are added here. They are
  // computed in float32, from the very values that are combined. Their rounding depends on the
  // processor.
  double* squares = nullptr;
};

// Sets `count` floats at `sum` to the weighted sum of one or more addends, taken in order, divided
// by `divisor`. Returns the sum of the results' squares, which are computed in float32.
//
// The addends may hold any bytes, and INT8's -128 is taken as a number. The results are
// bit-identical on every processor.
double WeightedSum(std::span<const Addend> addends, float divisor, size_t count, float* sum);

// Like WeightedSum, but takes each element's trimmed mean. It sorts the addends' weighted values
// together with `zeros` zeros, drops the `trim` lowest and the `trim` highest, and averages the
// rest, of which there must be at least one. The weights must be finite. A NaN counts as positive
// infinity.
double TrimmedMean(std::span<const Addend> addends, size_t zeros, size_t trim, size_t count,
                   float* mean);

}  // namespace gradwire
