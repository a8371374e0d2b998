// Checksums of tensors, by which clients find writes and recognize a repeated call, and which every
// delta carries. docs/protocol.md defines them, so they must never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradwire/tensor.h"

namespace gradwire {

// Returns a checksum of `bytes`, chained to the checksum `before`.
uint64_t ChecksumOf(std::span<const std::byte> bytes, uint64_t before = 0);

// Returns a tensor's checksum. It is a sum over the tensor's blocks, so the checksums of the
// shards' parts add up to it.
uint64_t TensorChecksum(DataType dtype, std::span<const std::byte> bytes);

}  // namespace gradwire
