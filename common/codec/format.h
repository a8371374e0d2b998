// The byte layout of the wire encodings.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gradwire/tensor.h"

namespace gradwire {

// An FP16 block is a float32 scale, then this many halves; a tensor's last block is shorter.
inline constexpr uint64_t kBlockElements = 1024;
inline constexpr uint64_t kScaleBytes = sizeof(float);
inline constexpr uint64_t kBlockBytes = kScaleBytes + 2 * kBlockElements;

inline constexpr float kLargestHalf = 65504;

// How one tensor's elements are laid out as bytes.
struct Format {
  DataType dtype = DataType::kFloat32;
  Encoding encoding = Encoding::kNone;

  // A unit is the smallest run that can be decoded alone: a block, or one element.
  constexpr uint64_t unit_elements() const {
    return encoding == Encoding::kFp16 ? kBlockElements : 1;
  }
  constexpr uint64_t unit_bytes() const { return Bytes(unit_elements()); }

  // The size of `elements` elements, which is also the offset of the unit that starts there.
  constexpr uint64_t Bytes(uint64_t elements) const {
    if (encoding == Encoding::kNone) return elements * SizeOf(dtype);
    const uint64_t blocks = (elements + kBlockElements - 1) / kBlockElements;
    return 2 * elements + (encoding == Encoding::kFp16 ? blocks * kScaleBytes : 0);
  }

  bool operator==(const Format&) const = default;
};

// The encoding that a tensor gets when `asked` is asked of its whole bundle.
inline Encoding EncodingFor(const TensorSpec& spec, Encoding asked) {
  const bool wide = spec.dtype == DataType::kFloat32 || spec.dtype == DataType::kFloat64;
  return wide && !spec.is_buffer ? asked : Encoding::kNone;
}

}  // namespace gradwire
