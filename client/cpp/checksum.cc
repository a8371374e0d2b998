#include "client/cpp/checksum.h"

#include <algorithm>

#include "client/cpp/checksum_avx2.h"

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace gradwire::internal {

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

absl::Status ChecksumDecoder::Decode(const Run& run, std::byte* tensor) {
  if (run.first_element == 0) blocks_ = 0;
  return DecodeRun(layout_, run, tensor,
                   [&](std::span<const std::byte> values) { Add(run.tensor, values); });
}

void ChecksumDecoder::Add(size_t tensor, std::span<const std::byte> values) {
  const Layout::Entry& entry = layout_[tensor];
  const size_t block = kBlockElements * SizeOf(entry.spec.dtype);
  const uint64_t first = entry.spec.part ? entry.spec.part->first_element / kBlockElements : 0;
  while (!values.empty()) {
    const size_t size = std::min(block, entry.plain_bytes() - blocks_ * block);
    std::span<const std::byte> taken =
        values.first(std::min(values.size(), size - partial_.size()));
    values = values.subspan(taken.size());
    if (taken.size() < size) {
      partial_.insert(partial_.end(), taken.begin(), taken.end());
      if (partial_.size() < size) return;
      taken = partial_;
    }
    sums_[tensor] += ChecksumOf(taken, first + blocks_++);
    partial_.clear();
  }
}

}  // namespace gradwire::internal
