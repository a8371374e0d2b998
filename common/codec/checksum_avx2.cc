#include "common/codec/checksum_avx2.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace gradwire {

uint64_t Xxh3WithAvx2(const void* bytes, size_t size) { return XXH3_64bits(bytes, size); }

}  // namespace gradwire
