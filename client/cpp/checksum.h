// Checksums of tensors, by which both clients find writes and recognize a repeated call. They are
// never stored or sent, so they may change between releases.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/tensor/bundle_reader.h"

namespace gradwire::internal {

// Returns a checksum of `bytes`, chained to the checksum `before`.
uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t before = 0);

// Returns a tensor's checksum. It is a sum over the tensor's blocks, so the checksums of the
// shards' parts add up to it.
uint64_t TensorChecksum(DataType dtype, std::span<const std::byte> bytes);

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
