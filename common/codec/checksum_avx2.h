// XXH3 chooses its instructions when it is compiled, so checksum.cc needs this second copy of it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

// Call it only on a processor that has AVX2.
uint64_t Xxh3WithAvx2(const void* bytes, size_t size);

}  // namespace gradwire
