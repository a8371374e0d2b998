#include "common/codec/checksum.h"

#include <algorithm>

#include "common/codec/checksum_avx2.h"
#include "common/codec/format.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace gradwire {

// It is XXH3, because Abseil's CRC32C is several times slower unless Abseil was built for a
// particular processor.
uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t before) {
#ifdef __x86_64__
  const auto hash = __builtin_cpu_supports("avx2") ? Xxh3WithAvx2 : XXH3_64bits;
#else
  const auto hash = XXH3_64bits;
#endif
  // A seed would slow down the hash of the bytes themselves.
  const uint64_t own = hash(bytes.data(), bytes.size());
  return XXH3_64bits_withSeed(&own, sizeof(own), before);
}

uint64_t TensorChecksum(DataType dtype, std::span<const std::byte> bytes) {
  const size_t block = kBlockElements * SizeOf(dtype);
  uint64_t sum = 0;
  for (size_t at = 0, index = 0; at < bytes.size(); at += block, ++index)
    sum += ChecksumOf(bytes.subspan(at, std::min(block, bytes.size() - at)), index);
  return sum;
}

}  // namespace gradwire
