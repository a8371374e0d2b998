// Pooled memory for tensors and chunks, used by the server and the C++ client.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <string>

namespace gradwire {

// Reference-counted memory, aligned for any element type. A new buffer is uninitialized.
using Buffer = std::shared_ptr<std::byte>;
using ConstBuffer = std::shared_ptr<const std::byte>;

// An allocator that keeps large freed blocks as spares for reuse, instead of unmapping them.
// Training asks for the same sizes every round, and faulting a block in costs more than filling it.
//
// Thread-safe. Copies of a BufferPool share one pool, and buffers may outlive the pool.
class BufferPool {
 public:
  // Mapped memory, which its destructor unmaps.
  class Block {
   public:
    virtual ~Block() = default;
    virtual std::byte* data() const = 0;
    // If false, the pool unmaps the block instead of handing it out again.
    virtual bool reusable() const { return true; }
  };
  // Maps a block of this size. If it returns null, the pool maps private memory instead.
  using Mapper = std::function<std::shared_ptr<Block>(size_t)>;

  // Blocks should start this far into a page, to avoid a slow case on AMD processors: a copy is 15
  // times slower when its target is 1 to 31 bytes ahead of its source within a page. The kernel
  // copies sent data to just past the start of its own page, after the message's header, so a
  // page-aligned source would hit that case.
  static constexpr size_t kPageOffset = size_t{17} * 64;

  // The pool unmaps spare blocks as needed to keep its total bytes, in use and spare, under
  // `ceiling`. The ceiling never makes an allocation fail.
  explicit BufferPool(uint64_t ceiling = std::numeric_limits<uint64_t>::max());

  // Returns a view of this pool whose large blocks come from `mapper`. They share the ceiling, but
  // are reused only by views with the same `owner`, so they never hold anyone else's bytes.
  BufferPool For(std::string owner, Mapper mapper) const;

  // Returns a buffer of `size` bytes. Throws std::bad_alloc if the system is out of memory.
  Buffer Allocate(size_t size) const;

  // Unmaps the blocks that have been spare since `time` or earlier, and those that are not
  // reusable.
  void DropSpareSince(std::chrono::steady_clock::time_point time) const;

  uint64_t spare_bytes() const;

 private:
  class Blocks;
  std::shared_ptr<Blocks> blocks_;
  std::string owner_;
  Mapper mapper_;
};

}  // namespace gradwire
