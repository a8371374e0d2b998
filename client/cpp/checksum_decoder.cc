#include "client/cpp/checksum_decoder.h"

#include <algorithm>

namespace gradwire::internal {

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
