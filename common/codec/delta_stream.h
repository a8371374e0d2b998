// Writes and reads the bytes of a delta, one change at a time. delta.h works on whole tensors.
// "Deltas" in docs/protocol.md has the layout.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "gradwire/tensor.h"

namespace gradwire {

// A delta starts with the checksum of its result and the count of its changes. The delta of an
// unchanged tensor has nothing more.
inline constexpr size_t kDeltaHeaderBytes = 16;
inline constexpr size_t kChangesInGroup = 256;

// A delta sees a tensor as *words*: unsigned integers with the bits of an element, or of half a
// complex one. A *change* is a word's index, and what to add to the word, with wraparound.
constexpr size_t WordBytes(DataType dtype) { return SizeOf(RealType(dtype)); }

// Calls `visit` with a value of the type of a word, and returns its result.
template <typename Visit>
auto WithWord(DataType dtype, const Visit& visit) {
  switch (WordBytes(dtype)) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    default:
      return visit(uint64_t{});
  }
}

// Builds one delta.
class DeltaWriter {
 public:
  explicit DeltaWriter(DataType dtype) : mask_(UINT64_MAX >> (64 - 8 * WordBytes(dtype))) {}

  // Adds a change, unless its difference is 0 in the width of a word. Indices must rise.
  void Add(uint64_t index, uint64_t difference) {
    // There is no branch on the difference, because a processor cannot predict it.
    indices_[waiting_] = index;
    differences_[waiting_] = difference & mask_;
    waiting_ += (difference & mask_) != 0 ? 1 : 0;
    if (waiting_ == kChangesInGroup) Flush();
  }
  uint64_t count() const { return written_ + waiting_; }
  std::string Finish(uint64_t checksum) &&;

 private:
  void Flush();

  const uint64_t mask_;
  std::string bytes_ = std::string(kDeltaHeaderBytes, '\0');
  uint64_t written_ = 0;
  uint64_t next_index_ = 0;
  size_t waiting_ = 0;
  std::array<uint64_t, kChangesInGroup> indices_;
  std::array<uint64_t, kChangesInGroup> differences_;
};

// Reads one delta, which may be any bytes. A fault ends the changes, and status() then has a
// message that is worded to follow "the delta".
class DeltaReader {
 public:
  // `delta` must outlive the reader. `tensor_bytes` is the size of the dense tensor.
  DeltaReader(DataType dtype, uint64_t tensor_bytes, std::span<const std::byte> delta);

  uint64_t checksum() const { return checksum_; }
  // No more than the tensor has words, or than the delta has room for.
  uint64_t count() const { return count_; }
  const absl::Status& status() const { return status_; }

  // Calls `visit(index, difference)` for each unread change whose index is below `stop`.
  template <typename Visit>
  void ReadUpTo(uint64_t stop, const Visit& visit) {
    while (next_ < size_ || ReadGroup()) {
      const size_t size = size_;
      size_t next = next_;
      for (; next < size && indices_[next] < stop; ++next)
        visit(indices_[next], differences_[next]);
      next_ = next;
      if (next < size) return;
    }
  }

 private:
  // Returns false at the end, or at a fault.
  bool ReadGroup();
  bool Fail(std::string_view fault);

  const uint64_t mask_;
  const uint64_t words_;
  std::span<const std::byte> rest_;
  absl::Status status_;
  uint64_t checksum_ = 0;
  uint64_t count_ = 0;
  uint64_t unpacked_ = 0;
  // The current group, its size, and its first unread change.
  std::array<uint64_t, kChangesInGroup> indices_;
  std::array<uint64_t, kChangesInGroup> differences_;
  size_t size_ = 0;
  size_t next_ = 0;
};

}  // namespace gradwire
