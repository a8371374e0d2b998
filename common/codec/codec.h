// Encodes, decodes and copies tensor data, with SIMD kernels chosen for the processor at run time.
// `plain` is a tensor's ordinary bytes, and `wire` is the encoded form that format.h describes.
//
// The `count` elements must start at the boundary of a unit (see Format). Pointers need no
// alignment. The results are bit-identical on every processor. NaN and infinity are preserved,
// except that INT8 turns both into NaN.
#pragma once

#include <cstddef>
#include <string_view>

#include "common/codec/format.h"

namespace gradwire {

// Returns false if a finite float64 value is beyond float32's range, which no encoding exceeds.
//
// `residual`, if not null, holds one float per element for INT8's error feedback. It is added to
// the values before they are rounded, and is then overwritten with the new rounding error.
[[nodiscard]] bool Encode(Format format, const std::byte* plain, size_t count, std::byte* wire,
                          float* residual = nullptr);

// Returns false if a block's scale is invalid: the scale is not finite, or it overflows float32
// when multiplied by one of the block's finite halves (FP16) or by 127 (INT8). Also returns false
// if a decoded value overflows a 16-bit tensor's type.
[[nodiscard]] bool Decode(Format format, const std::byte* wire, size_t count, std::byte* plain);

// Converts any float type to float32. Returns false if a finite value is beyond float32's range.
bool ToFloats(DataType dtype, const std::byte* plain, size_t count, float* floats);
// The inverse. Returns false if `dtype` is float16 and a finite value is beyond its range.
bool FromFloats(DataType dtype, const float* floats, size_t count, std::byte* plain);

// Returns the largest magnitude among a float tensor's elements, or infinity if any element is not
// finite.
double PeakMagnitude(Format format, const std::byte* wire, size_t count);

// How Copy writes to memory. kPastCache uses non-temporal stores, and suits a bundle of tensors
// that is too large to stay in the cache. It avoids reading each cache line before overwriting it,
// and leaves the cache to the socket buffers.
enum class Store : uint8_t { kCached, kPastCache };
constexpr Store StoreFor(uint64_t bundle_bytes) {
  return bundle_bytes > (uint64_t{8} << 20) ? Store::kPastCache : Store::kCached;
}
void Copy(const std::byte* from, size_t size, std::byte* to, Store store);

// Returns the name of the instruction set in use, such as "AVX2".
std::string_view SimdTarget();

}  // namespace gradwire
