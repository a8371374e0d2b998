#include "common/codec/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "common/codec/checksum.h"
#include "common/codec/format.h"

namespace gradwire {
namespace {

// A delta is made only if at most one word in this many differs.
constexpr uint64_t kWordsPerChange = 4;
constexpr size_t kSamples = 64;
constexpr size_t kSampleBytes = 64;
constexpr size_t kLargestBlockBytes = kBlockElements * SizeOf(DataType::kComplex128);
constexpr size_t kCacheLineBytes = 64;
// A pass asks for memory this far ahead, because the checksum's work keeps the processor from
// running far enough ahead by itself. It asks for the L2 cache, which can await more lines at once.
constexpr size_t kPrefetchBytes = 16384;

template <typename Word>
Word Load(const std::byte* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

template <typename Word>
void AddTo(std::byte* at, Word difference) {
  const auto sum = static_cast<Word>(Load<Word>(at) + difference);
  std::memcpy(at, &sum, sizeof sum);
}

size_t BlockBytes(DataType dtype) { return kBlockElements * SizeOf(dtype); }

void PrefetchBeyond(ByteSpan tensor, size_t at, size_t size) {
  const size_t stop = std::min(at + kPrefetchBytes + size, tensor.size());
  for (at += kPrefetchBytes; at < stop; at += kCacheLineBytes)
    __builtin_prefetch(&tensor[at], 0, 2);
}

// Calls `visit(offset, size)` for each sample of a tensor. Samples start at a word.
template <typename Visit>
void ForEachSample(size_t tensor_bytes, const Visit& visit) {
  const size_t lines = (tensor_bytes + kSampleBytes - 1) / kSampleBytes;
  // An odd stride keeps the samples of a matrix out of a single column.
  const size_t stride = ((lines + kSamples - 1) / kSamples | 1) * kSampleBytes;
  for (size_t at = 0; at < tensor_bytes; at += stride)
    visit(at, std::min(kSampleBytes, tensor_bytes - at));
}

// Adds the changes of one block, whose first word has the index `first`.
template <typename Word>
void CompareBlock(const std::byte* before, const std::byte* after, size_t size, uint64_t first,
                  DeltaWriter& writer) {
  // List the runs of 8 bytes that differ. This loop has no branch on the data.
  std::array<uint16_t, kLargestBlockBytes / 8> runs;
  size_t count = 0;
  size_t at = 0;
#pragma GCC unroll 8
  for (; at + 8 <= size; at += 8) {
    runs[count] = static_cast<uint16_t>(at);
    count += Load<uint64_t>(before + at) != Load<uint64_t>(after + at) ? 1 : 0;
  }
  const auto add = [&](size_t offset) {
    writer.Add(first + offset / sizeof(Word),
               uint64_t{Load<Word>(after + offset)} - Load<Word>(before + offset));
  };
  for (size_t i = 0; i < count; ++i) {
    for (size_t offset = 0; offset < 8; offset += sizeof(Word)) add(runs[i] + offset);
  }
  for (; at < size; at += sizeof(Word)) add(at);
}

bool HasTooMany(const DeltaWriter& writer, DataType dtype, uint64_t tensor_bytes) {
  return writer.count() * kWordsPerChange > tensor_bytes / WordBytes(dtype);
}

std::optional<std::string> IfSmaller(std::string delta, uint64_t tensor_bytes) {
  return delta.size() < tensor_bytes ? std::optional(std::move(delta)) : std::nullopt;
}

// `copy` is null, or the memory of `before`.
std::optional<std::string> Compare(DataType dtype, ByteSpan before, ByteSpan after,
                                   std::byte* copy) {
  if (after.size() <= kDeltaHeaderBytes || !FewDiffer(dtype, before, after)) return std::nullopt;
  DeltaWriter writer(dtype);
  uint64_t checksum = 0;
  const size_t block = BlockBytes(dtype);
  for (size_t at = 0, index = 0; at < after.size(); at += block, ++index) {
    const size_t size = std::min(block, after.size() - at);
    PrefetchBeyond(before, at, size);
    PrefetchBeyond(after, at, size);
    if (std::memcmp(&before[at], &after[at], size) != 0) {
      WithWord(dtype, [&]<typename Word>(Word) {
        CompareBlock<Word>(&before[at], &after[at], size, at / sizeof(Word), writer);
      });
      if (HasTooMany(writer, dtype, after.size())) return std::nullopt;
      if (copy != nullptr) std::memcpy(copy + at, &after[at], size);
    }
    checksum += ChecksumOf(after.subspan(at, size), index);
  }
  return IfSmaller(std::move(writer).Finish(checksum), after.size());
}

}  // namespace

bool FewDiffer(DataType dtype, ByteSpan before, ByteSpan after) {
  return WithWord(dtype, [&]<typename Word>(Word) {
    size_t words = 0;
    size_t differ = 0;
    ForEachSample(after.size(), [&](size_t first, size_t size) {
      for (size_t at = first; at < first + size; at += sizeof(Word), ++words)
        differ += Load<Word>(&before[at]) != Load<Word>(&after[at]) ? 1 : 0;
    });
    // The limit is above that of a delta, because samples are only an estimate.
    return differ * (kWordsPerChange - 1) <= words;
  });
}

void CopySamples(ByteSpan from, std::byte* to) {
  ForEachSample(from.size(),
                [&](size_t at, size_t size) { std::memcpy(to + at, &from[at], size); });
}

std::optional<std::string> MakeDelta(DataType dtype, ByteSpan before, ByteSpan after) {
  return Compare(dtype, before, after, nullptr);
}

std::optional<std::string> UpdateCopy(DataType dtype, std::span<std::byte> copy, ByteSpan after) {
  return Compare(dtype, copy, after, copy.data());
}

std::string EmptyDelta(uint64_t checksum) { return DeltaWriter(DataType::kUInt8).Finish(checksum); }

std::optional<std::string> MergeDeltas(DataType dtype, uint64_t tensor_bytes,
                                       std::span<const ByteSpan> deltas) {
  std::vector<DeltaReader> readers;
  readers.reserve(deltas.size());
  for (const ByteSpan delta : deltas) readers.emplace_back(dtype, tensor_bytes, delta);
  // The differences are added up in a window of words, with one bit for each word that has any.
  constexpr size_t kWindow = 4096;
  std::vector<uint64_t> sums(kWindow);
  std::array<uint64_t, kWindow / 64> touched{};
  DeltaWriter writer(dtype);
  for (uint64_t first = 0; first < tensor_bytes / WordBytes(dtype); first += kWindow) {
    for (DeltaReader& reader : readers) {
      reader.ReadUpTo(first + kWindow, [&](uint64_t index, uint64_t difference) {
        sums[index % kWindow] += difference;
        touched[index % kWindow / 64] |= uint64_t{1} << (index % 64);
      });
    }
    for (size_t i = 0; i < touched.size(); ++i) {
      for (uint64_t bits = std::exchange(touched[i], 0); bits != 0; bits &= bits - 1) {
        const size_t word = 64 * i + std::countr_zero(bits);
        writer.Add(first + word, std::exchange(sums[word], 0));
      }
    }
    if (HasTooMany(writer, dtype, tensor_bytes)) return std::nullopt;
  }
  return IfSmaller(std::move(writer).Finish(readers.back().checksum()), tensor_bytes);
}

absl::StatusOr<bool> ExpandDelta(DataType dtype, ByteSpan before, ByteSpan delta,
                                 std::byte* after) {
  DeltaReader reader(dtype, before.size(), delta);
  uint64_t checksum = 0;
  const size_t block = BlockBytes(dtype);
  WithWord(dtype, [&]<typename Word>(Word) {
    for (size_t at = 0, index = 0; at < before.size() && reader.status().ok();
         at += block, ++index) {
      const size_t size = std::min(block, before.size() - at);
      PrefetchBeyond(before, at, size);
      PrefetchBeyond({after, before.size()}, at, size);
      std::memcpy(after + at, &before[at], size);
      reader.ReadUpTo((at + size) / sizeof(Word), [&](uint64_t word, uint64_t difference) {
        AddTo(after + word * sizeof(Word), static_cast<Word>(difference));
      });
      checksum += ChecksumOf({after + at, size}, index);
    }
  });
  if (!reader.status().ok()) return reader.status();
  return checksum == reader.checksum();
}

absl::StatusOr<UnpackedDelta> UnpackedDelta::Of(DataType dtype, uint64_t tensor_bytes,
                                                ByteSpan delta) {
  DeltaReader reader(dtype, tensor_bytes, delta);
  UnpackedDelta unpacked;
  unpacked.dtype_ = dtype;
  unpacked.tensor_bytes_ = tensor_bytes;
  unpacked.checksum_ = reader.checksum();
  if (reader.count() > 0) unpacked.starts_.resize(unpacked.blocks() + 1);
  unpacked.offsets_.resize(reader.count());
  unpacked.differences_.resize(reader.count() * WordBytes(dtype));
  WithWord(dtype, [&]<typename Word>(Word) {
    const int block_bits = std::countr_zero(BlockBytes(dtype));
    size_t* const starts = unpacked.starts_.data();
    uint16_t* const offsets = unpacked.offsets_.data();
    std::byte* const differences = unpacked.differences_.data();
    size_t done = 0;
    reader.ReadUpTo(UINT64_MAX, [&](uint64_t word, uint64_t difference) {
      const uint64_t at = word * sizeof(Word);
      const uint64_t block = at >> block_bits;
      offsets[done] = static_cast<uint16_t>(at - (block << block_bits));
      std::memcpy(differences + done * sizeof(Word), &difference, sizeof(Word));
      starts[block + 1] = ++done;
    });
  });
  if (!reader.status().ok()) return reader.status();
  // A block with no changes ends where the one before it does.
  for (size_t i = 1; i < unpacked.starts_.size(); ++i)
    unpacked.starts_[i] = std::max(unpacked.starts_[i], unpacked.starts_[i - 1]);
  return unpacked;
}

size_t UnpackedDelta::block_bytes() const { return BlockBytes(dtype_); }

template <typename Word>
void UnpackedDelta::ChangeBlock(std::byte* tensor, size_t block, Word sign) const {
  if (starts_.empty()) return;
  std::byte* const start = tensor + block * block_bytes();
  const uint16_t* const offsets = offsets_.data();
  const std::byte* const differences = differences_.data();
  for (size_t i = starts_[block], stop = starts_[block + 1]; i < stop; ++i) {
    AddTo(start + offsets[i],
          static_cast<Word>(uint64_t{sign} * Load<Word>(differences + i * sizeof(Word))));
  }
}

uint64_t UnpackedDelta::Apply(std::byte* tensor, size_t first, size_t stop) const {
  return WithWord(dtype_, [&]<typename Word>(Word) {
    const ByteSpan bytes(tensor, tensor_bytes_);
    const size_t size = block_bytes();
    uint64_t checksum = 0;
    if (first < stop) ChangeBlock(tensor, first, Word{1});
    for (size_t block = first; block < stop; ++block) {
      const size_t at = block * size;
      PrefetchBeyond(bytes, at, size);
      // The changes run one block ahead, because a wide load must wait for a narrow store.
      if (block + 1 < stop) ChangeBlock(tensor, block + 1, Word{1});
      checksum += ChecksumOf(bytes.subspan(at, std::min(size, bytes.size() - at)), block);
    }
    return checksum;
  });
}

void UnpackedDelta::Revert(std::byte* tensor) const {
  WithWord(dtype_, [&]<typename Word>(Word) {
    for (size_t block = 0; block < blocks(); ++block)
      ChangeBlock(tensor, block, static_cast<Word>(-1));
  });
}

}  // namespace gradwire
