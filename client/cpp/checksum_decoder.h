// Finds the checksums of tensors as they are received.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/codec/checksum.h"
#include "common/tensor/bundle_reader.h"

namespace gradwire::internal {

// Decodes a bundle's runs, and finds the checksum of each tensor or part while its values are in
// the cache.
class ChecksumDecoder {
 public:
  // `layout` must outlive the decoder.
  explicit ChecksumDecoder(const Layout& layout) : layout_(layout), sums_(layout.size()) {}

  // Like DecodeRun. A tensor's runs must all be passed, in order, or none of them.
  absl::Status Decode(const Run& run, std::byte* tensor);
  uint64_t sum(size_t tensor) const { return sums_[layout_[tensor].owner]; }

 private:
  void Add(size_t tensor, std::span<const std::byte> values);

  const Layout& layout_;
  std::vector<uint64_t> sums_;
  // How many blocks of the current tensor have been added, and the start of the next one.
  uint64_t blocks_ = 0;
  std::vector<std::byte> partial_;
};

}  // namespace gradwire::internal
