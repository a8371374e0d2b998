#include "common/codec/delta.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "common/codec/checksum.h"
#include "common/codec/indices.h"
#include "common/codec/numbers.h"

namespace gradwire {
namespace {

using Memory = std::vector<std::byte>;

Memory AnyBytes(size_t size, std::mt19937_64& random) {
  Memory bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

// Changes about one element in `one_in`: some a little, and some in any of their bytes.
Memory Changed(Memory bytes, DataType dtype, size_t one_in, std::mt19937_64& random) {
  for (size_t at = 0; at < bytes.size(); at += SizeOf(dtype)) {
    if (random() % one_in != 0) continue;
    const size_t count = random() % 2 == 0 ? 1 : SizeOf(dtype);
    for (size_t i = 0; i < count; ++i) bytes[at + i] ^= static_cast<std::byte>(random() | 1);
  }
  return bytes;
}

TEST(NumbersTest, EveryWidthComesBackAndNoPrefixIsTaken) {
  std::mt19937_64 random(1);
  for (int usual = 0; usual < 64; ++usual) {
    std::vector<uint64_t> numbers = {0, UINT64_MAX};
    for (int i = 0; i < 64; ++i)
      numbers.insert(numbers.end(), {random() >> i, random() >> usual, random() >> usual});
    std::string packed;
    PackNumbers(numbers, packed);
    std::vector<uint64_t> back(numbers.size());
    ByteSpan cut = BytesOf(packed).first(packed.size() - 1);
    EXPECT_FALSE(UnpackNumbers(cut, back));
    packed += "more";
    ByteSpan in = BytesOf(packed);
    ASSERT_TRUE(UnpackNumbers(in, back));
    EXPECT_EQ(back, numbers);
    EXPECT_EQ(in.size(), 4);
  }
}

TEST(IndicesTest, RandomIndicesTakeLittleMoreThanTheirEntropy) {
  std::mt19937_64 random(2);
  for (const uint64_t one_in : {10, 33, 100, 5000}) {
    std::geometric_distribution<uint64_t> gap(1 / static_cast<double>(one_in));
    std::vector<uint64_t> indices = {7};
    while (indices.size() < 10000) indices.push_back(indices.back() + 1 + gap(random));
    std::string packed;
    PackIndices(indices, 7, packed);
    EXPECT_LT(8 * static_cast<double>(packed.size()) / 10000, std::log2(one_in) + 1.8);
    std::vector<uint64_t> back(indices.size());
    ByteSpan in = BytesOf(packed);
    ASSERT_TRUE(UnpackIndices(in, 7, indices.back() + 1, back));
    EXPECT_EQ(back, indices);
    in = BytesOf(packed);
    EXPECT_FALSE(UnpackIndices(in, 7, indices.back(), back));
  }
}

TEST(DeltaTest, AChainOfDeltasIsExactInEveryTypeHoweverItIsApplied) {
  std::mt19937_64 random(3);
  for (size_t type = 1; type <= internal::kDataTypes.size(); ++type) {
    for (const size_t elements : {203, 1024, 5121, 20003}) {
      const auto dtype = static_cast<DataType>(type);
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << " " << elements);
      const Memory first = AnyBytes(elements * SizeOf(dtype), random);
      Memory newest = first;
      Memory copy = first;
      std::vector<std::string> deltas;
      for (const size_t one_in : {20, 1000, 50}) {
        const Memory next = Changed(newest, dtype, one_in, random);
        deltas.push_back(MakeDelta(dtype, newest, next).value_or(""));
        EXPECT_EQ(UpdateCopy(dtype, copy, next), deltas.back());
        Memory expanded(next.size());
        ASSERT_TRUE(ExpandDelta(dtype, newest, BytesOf(deltas.back()), expanded.data()).value());
        ASSERT_TRUE(expanded == next && copy == next);
        newest = next;
      }
      const std::array chain = {BytesOf(deltas[0]), BytesOf(deltas[1]), BytesOf(deltas[2])};
      const std::string merged = MergeDeltas(dtype, first.size(), chain).value_or("");
      EXPECT_EQ(merged, MakeDelta(dtype, first, newest));

      const UnpackedDelta delta = UnpackedDelta::Of(dtype, first.size(), BytesOf(merged)).value();
      Memory patched = first;
      const size_t middle = delta.blocks() / 2;
      uint64_t checksum = delta.Apply(patched.data(), middle, delta.blocks());
      checksum += delta.Apply(patched.data(), 0, middle);
      EXPECT_TRUE(patched == newest);
      EXPECT_EQ(checksum, delta.checksum());
      EXPECT_EQ(checksum, TensorChecksum(dtype, newest));
      EXPECT_NE(delta.Apply(patched.data(), 0, delta.blocks()), checksum);
      delta.Revert(patched.data());
      EXPECT_TRUE(patched == newest);
    }
  }
}

TEST(DeltaTest, ATensorThatChangesMuchOrIsTinyHasNone) {
  std::mt19937_64 random(4);
  const DataType dtype = DataType::kBFloat16;
  const Memory before = AnyBytes(200'000, random);
  EXPECT_EQ(MakeDelta(dtype, before, before), EmptyDelta(TensorChecksum(dtype, before)));
  EXPECT_TRUE(MakeDelta(dtype, before, Changed(before, dtype, 5, random)));
  EXPECT_FALSE(MakeDelta(dtype, before, Changed(before, dtype, 3, random)));
  EXPECT_FALSE(MakeDelta(dtype, ByteSpan(before).first(16), ByteSpan(before).first(16)));

  // Samples that agree do not hide the rest.
  Memory after = Changed(before, dtype, 1, random);
  EXPECT_FALSE(FewDiffer(dtype, before, after));
  CopySamples(before, after.data());
  EXPECT_TRUE(FewDiffer(dtype, before, after));
  EXPECT_FALSE(MakeDelta(dtype, before, after));
}

TEST(DeltaTest, NoFlippedBitOrCutGivesWrongValues) {
  std::mt19937_64 random(5);
  const DataType dtype = DataType::kFloat16;
  const Memory before = AnyBytes(6000, random);
  const Memory after = Changed(before, dtype, 10, random);
  const std::string delta = MakeDelta(dtype, before, after).value_or("");
  Memory result(before.size());
  for (size_t bit = 0; bit < 8 * delta.size(); ++bit) {
    std::string flipped = delta;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << bit % 8));
    // A bit of padding makes no difference.
    const bool taken = ExpandDelta(dtype, before, BytesOf(flipped), result.data()).value_or(false);
    ASSERT_TRUE(!taken || result == after) << bit;
  }
  for (size_t size = 0; size < delta.size(); ++size)
    ASSERT_FALSE(UnpackedDelta::Of(dtype, before.size(), BytesOf(delta).first(size)).ok());
  EXPECT_FALSE(UnpackedDelta::Of(dtype, before.size(), BytesOf(delta + '\0')).ok());
}

}  // namespace
}  // namespace gradwire
