#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>

namespace gradwire {

// Uninitialized memory, aligned for any element type.
using Buffer = std::shared_ptr<std::byte>;
using ConstBuffer = std::shared_ptr<const std::byte>;

// Hands large blocks out again instead of unmapping them. Training asks for the same sizes every
// round, and faulting a block in costs more than filling it.
//
// Thread-safe. Copies share one pool, and buffers may outlive it.
class BufferPool {
 public:
  // Spare blocks are dropped as needed to keep those in use and those spare under `ceiling`.
  explicit BufferPool(uint64_t ceiling = std::numeric_limits<uint64_t>::max());

  // Throws std::bad_alloc.
  Buffer Allocate(size_t size) const;

  // Returns to the system the blocks that have been spare since `time`.
  void DropSpareSince(std::chrono::steady_clock::time_point time) const;

  uint64_t spare_bytes() const;

 private:
  class Blocks;
  std::shared_ptr<Blocks> blocks_;
};

}  // namespace gradwire
