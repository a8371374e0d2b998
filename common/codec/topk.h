// Makes and reads top-k tensors, which hold a few elements of each block as small integers. "Top-k
// tensors" in docs/protocol.md has the layout. Tensors need no alignment.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/codec/delta.h"
#include "common/codec/format.h"

namespace gradwire {

// A tensor with no more elements than this is not worth packing.
inline constexpr uint64_t kLargestSentWhole = 64;
// A contribution may have this many entries for each of its blocks, and PackTopK makes half as
// many.
inline constexpr uint64_t kMostEntriesPerBlock = 64;

// The share of a drift's residual that is kept. The next local steps find much of it again, so
// keeping all of it would overshoot.
inline constexpr float kDecayOfDrifts = 0.75;

constexpr uint64_t BlocksOf(uint64_t elements) {
  return (elements + kBlockElements - 1) / kBlockElements;
}

// Adds `count` floats of type `dtype` to `decay` times `residual`, and moves the largest elements
// of each block from there into the result. The result is marked as not finite if a sum is not a
// finite float32, and `residual` is then of no further use.
std::string PackTopK(DataType dtype, const std::byte* plain, uint64_t count, float* residual,
                     float decay = 1);

// Packs all the `values`, which have the type `dtype`, for a tensor of `count` elements. Value i
// belongs at `indices[i] - first`. They are rounded to about 3 bits, unless they are small
// multiples of `unit` and a power of two, as is a mean of PackTopK's results with equal weights.
std::string PackEntries(DataType dtype, std::span<const int64_t> indices, const std::byte* values,
                        uint64_t first, uint64_t count, double unit);

// Reads a top-k tensor, which may be any bytes. A fault's message is worded to follow its name.
class TopKReader {
 public:
  // Gets some entries, in rising order: their indices, and their values in the tensor's type.
  using Visit = absl::FunctionRef<void(std::span<const uint64_t>, const std::byte*)>;

  // `packed` must outlive the reader. It stands for `count` floats of type `dtype`.
  TopKReader(DataType dtype, uint64_t count, ByteSpan packed);

  // Read visits no more entries than this.
  uint64_t entries() const { return integers_.count(); }
  // Call it once. It may have visited some entries when it fails.
  absl::Status Read(Visit visit);
  // After Read, the largest magnitude. It is infinite if the tensor is marked as not finite, or if
  // a value is beyond the range of float32 or of the tensor's type. The values are then of no use.
  double peak() const { return peak_; }

 private:
  const DataType dtype_;
  const ByteSpan exponents_;
  DeltaReader integers_;
  double peak_ = 0;
};

// Fills `plain` with the dense tensor. Fails as TopKReader does, or if a value is not finite.
absl::Status ExpandTopK(DataType dtype, uint64_t count, ByteSpan packed, std::byte* plain);

}  // namespace gradwire
