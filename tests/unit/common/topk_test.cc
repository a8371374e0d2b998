#include "common/codec/topk.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "common/codec/codec.h"
#include "common/codec/largest.h"
#include "common/codec/sparse_step.h"

namespace gradwire {
namespace {

std::vector<float> Gaussians(size_t count, float deviation, std::mt19937_64& random) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

template <typename T>
std::byte* MemoryOf(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

TEST(TopKTest, TheChoiceIsThatOfAStableSort) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    // Narrow ranges make ties, and a stride can put all the large ranks in a few columns.
    const uint64_t range = uint64_t{2} << trial % 31;
    const size_t stride = size_t{1} << trial % 7;
    BlockRanks ranks{};
    for (size_t i = 0; i < ranks.size(); i += stride)
      ranks[i] = static_cast<int32_t>(trial % 50 == 0 ? INT32_MAX : random() % range);
    std::vector<uint16_t> expected(ranks.size());
    std::iota(expected.begin(), expected.end(), 0);
    std::ranges::stable_sort(expected, std::greater(), [&](uint16_t i) { return ranks[i]; });
    expected.resize(trial % 2 == 0 ? 32 : 64);
    std::erase_if(expected, [&](uint16_t i) { return ranks[i] == 0; });
    std::ranges::sort(expected);
    BlockOffsets offsets;
    const auto chosen =
        trial % 2 == 0 ? ChooseLargest<32>(ranks, offsets) : ChooseLargest<64>(ranks, offsets);
    ASSERT_EQ(std::vector(chosen.begin(), chosen.end()), expected) << trial;
  }
}

TEST(TopKTest, WhatIsSentAndWhatIsLeftAddUpInAHundredthOfTheBytes) {
  std::mt19937_64 random(2);
  for (const float deviation : {1e-41F, 1e-20F, 1.0F, 1e35F}) {
    std::vector<float> residual(100'003);
    std::vector<float> sent(residual.size());
    for (int round = 0; round < 4; ++round) {
      std::vector<float> values = Gaussians(residual.size(), deviation, random);
      const std::vector<float> before = residual;
      const std::string packed =
          PackTopK(DataType::kFloat32, MemoryOf(values), values.size(), residual.data());
      EXPECT_LT(packed.size(), values.size() * sizeof(float) / 100);
      ASSERT_TRUE(
          ExpandTopK(DataType::kFloat32, sent.size(), BytesOf(packed), MemoryOf(sent)).ok());
      for (size_t i = 0; i < sent.size(); ++i)
        ASSERT_EQ(sent[i] + residual[i], values[i] + before[i]);
    }
  }
}

TEST(TopKTest, NoPrefixIsTakenAndNoNanIsLost) {
  std::mt19937_64 random(3);
  std::vector<float> values = Gaussians(3000, 1, random);
  std::vector<float> residual(values.size());
  const std::string packed = PackTopK(DataType::kFloat32, MemoryOf(values), 3000, residual.data());
  for (size_t size = 0; size < packed.size(); ++size) {
    EXPECT_FALSE(
        ExpandTopK(DataType::kFloat32, 3000, BytesOf(packed).first(size), MemoryOf(residual)).ok());
  }
  for (const float odd : {NAN, -INFINITY}) {
    values.back() = odd;
    const std::string spoiled =
        PackTopK(DataType::kFloat32, MemoryOf(values), 3000, std::vector<float>(3000).data());
    TopKReader reader(DataType::kFloat32, 3000, BytesOf(spoiled));
    EXPECT_TRUE(reader.Read([](auto /*indices*/, auto /*values*/) {}).ok());
    EXPECT_TRUE(std::isinf(reader.peak()));
  }
}

TEST(SparseStepTest, DeltasAreSmallAndLeadToTheWantedValuesInTheEnd) {
  std::mt19937_64 random(4);
  constexpr size_t kCount = 20'000;
  for (const DataType dtype :
       {DataType::kFloat32, DataType::kFloat64, DataType::kBFloat16, DataType::kFloat16}) {
    std::vector<float> floats = Gaussians(kCount, 0.02F, random);
    std::vector<std::byte> published(kCount * SizeOf(dtype));
    std::vector<std::byte> wanted(published.size());
    FromFloats(dtype, floats.data(), kCount, published.data());
    for (float& value : floats) value += Gaussians(1, 1e-3F, random)[0];
    std::fill_n(floats.begin(), 50, 0.0F);
    std::fill_n(floats.begin() + 5000, 3, dtype == DataType::kFloat16 ? kLargestHalf : 3.38e38F);
    FromFloats(dtype, floats.data(), kCount, wanted.data());
    for (int step = 0; published != wanted; ++step) {
      ASSERT_LT(step, 1000) << NameOf(dtype);
      std::vector<std::byte> next = wanted;
      KeepLargestChanges(dtype, published.data(), next.data(), kCount);
      ASSERT_TRUE(std::isfinite(PeakMagnitude({dtype}, next.data(), kCount)));
      const std::string delta = MakeDelta(dtype, published, next).value_or("");
      ASSERT_FALSE(delta.empty());
      if (step == 0) {
        EXPECT_LT(delta.size(), kCount * sizeof(float) / 33) << NameOf(dtype);
      }
      std::vector<std::byte> received(next.size());
      ASSERT_TRUE(ExpandDelta(dtype, published, BytesOf(delta), received.data()).value());
      published = received;
    }
  }
}

}  // namespace
}  // namespace gradwire
