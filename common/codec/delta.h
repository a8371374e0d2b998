// Makes, merges and applies deltas. A delta turns one version of a tensor into another, exactly,
// and carries the TensorChecksum of the result. Tensors need no alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/delta_stream.h"

namespace gradwire {

using ByteSpan = std::span<const std::byte>;

inline ByteSpan BytesOf(const std::string& delta) { return std::as_bytes(std::span(delta)); }

// Returns false if a few samples show that too many words differ for a delta to pay. `before` and
// `after` have the same size, here and below.
bool FewDiffer(DataType dtype, ByteSpan before, ByteSpan after);
// Copies only the samples that FewDiffer looks at.
void CopySamples(ByteSpan from, std::byte* to);

// Returns the delta from `before` to `after`. Returns nullopt if the whole tensor should be sent:
// the delta is no smaller, or over a quarter of the words differ, which makes it slower.
std::optional<std::string> MakeDelta(DataType dtype, ByteSpan before, ByteSpan after);
// Like MakeDelta, and if there is a delta, also makes `copy` equal to `after`.
std::optional<std::string> UpdateCopy(DataType dtype, std::span<std::byte> copy, ByteSpan after);

// Returns the delta of a tensor that has not changed.
std::string EmptyDelta(uint64_t checksum);

// Returns one delta with the effect of one or more valid `deltas` in turn, or nullopt as MakeDelta.
std::optional<std::string> MergeDeltas(DataType dtype, uint64_t tensor_bytes,
                                       std::span<const ByteSpan> deltas);

// Fills `after` with `before` and the changes, and returns whether the result has the delta's
// checksum. Fails as DeltaReader does.
absl::StatusOr<bool> ExpandDelta(DataType dtype, ByteSpan before, ByteSpan delta, std::byte* after);

// A delta that has been checked and unpacked, so that applying it takes one quick pass over the
// tensor. Ranges of the tensor's blocks may be applied on different threads.
class UnpackedDelta {
 public:
  // Fails as DeltaReader does.
  static absl::StatusOr<UnpackedDelta> Of(DataType dtype, uint64_t tensor_bytes, ByteSpan delta);

  uint64_t checksum() const { return checksum_; }
  size_t blocks() const { return (tensor_bytes_ + block_bytes() - 1) / block_bytes(); }
  size_t block_bytes() const;

  // Changes the blocks [first, stop) in place, and returns their share of the result's checksum.
  uint64_t Apply(std::byte* tensor, size_t first, size_t stop) const;
  // Undoes Apply on all blocks.
  void Revert(std::byte* tensor) const;

 private:
  template <typename Word>
  void ChangeBlock(std::byte* tensor, size_t block, Word sign) const;

  DataType dtype_ = DataType::kFloat32;
  uint64_t tensor_bytes_ = 0;
  uint64_t checksum_ = 0;
  // The changes of block b are those from `starts_[b]` up to `starts_[b + 1]`. All three lists are
  // empty if there are no changes.
  std::vector<size_t> starts_;
  // For each change, its offset in bytes within its block, and its difference as a word.
  std::vector<uint16_t> offsets_;
  std::vector<std::byte> differences_;
};

}  // namespace gradwire
