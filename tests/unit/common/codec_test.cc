#include "common/codec/codec.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "common/codec/sum.h"
#include "hwy/targets.h"

namespace gradwire {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kInfinite = std::numeric_limits<float>::infinity();

// One byte off any alignment, as the pieces of a chunk may be.
std::vector<std::byte> Encoded(Encoding encoding, const std::vector<float>& values) {
  const Format format{DataType::kFloat32, encoding};
  std::vector<std::byte> wire(format.Bytes(values.size()) + 1);
  EXPECT_TRUE(
      Encode(format, std::as_bytes(std::span(values)).data(), values.size(), wire.data() + 1));
  return wire;
}

std::vector<float> RoundTrip(Encoding encoding, const std::vector<float>& values) {
  std::vector<float> decoded(values.size());
  EXPECT_TRUE(Decode({DataType::kFloat32, encoding}, Encoded(encoding, values).data() + 1,
                     values.size(), std::as_writable_bytes(std::span(decoded)).data()));
  return decoded;
}

std::vector<float> AnyBits(std::mt19937& random, size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::bit_cast<float>(static_cast<uint32_t>(random()));
  return values;
}

// Runs once for each instruction set that this processor has.
class CodecTest : public testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CodecTest, KeepsHalfPrecisionAtEveryScale) {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> mantissa(-2, 2);
  for (int exponent = -100; exponent <= 126; ++exponent) {
    std::vector<float> values(random() % 2100);
    for (float& value : values) value = std::ldexp(mantissa(random), exponent);
    const std::vector<float> fp16 = RoundTrip(Encoding::kFp16, values);
    const std::vector<float> bf16 = RoundTrip(Encoding::kBf16, values);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(fp16[i], values[i],
                  std::abs(values[i]) * 0x1p-11 + std::ldexp(1.0, exponent - 37));
      ASSERT_NEAR(bf16[i], values[i], std::abs(values[i]) * 0x1p-8);
    }
  }
}

TEST_P(CodecTest, FiniteValuesStayFiniteAndOthersStayAsTheyAre) {
  std::mt19937 random(2);
  std::vector<float> values = AnyBits(random, 50000);
  values.insert(values.end(), {kLargest, -kLargest, kInfinite, -kInfinite, NAN, 0, 0x1p-149F});
  for (const Encoding encoding : {Encoding::kFp16, Encoding::kBf16}) {
    const std::vector<float> decoded = RoundTrip(encoding, values);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(std::isnan(decoded[i]), std::isnan(values[i])) << values[i];
      ASSERT_EQ(std::isinf(decoded[i]), std::isinf(values[i])) << values[i];
    }
  }
}

TEST_P(CodecTest, Int8IsWithinHalfAStepAndMarksWhatIsNotFinite) {
  std::mt19937 random(5);
  std::uniform_real_distribution<float> mantissa(-2, 2);
  for (int exponent = -100; exponent <= 126; ++exponent) {
    std::vector<float> values(1 + random() % 2100);
    for (float& value : values) value = std::ldexp(mantissa(random), exponent);
    const size_t bad = random() % values.size();
    values[bad] = exponent % 2 == 0 ? NAN : -kInfinite;
    const std::vector<float> decoded = RoundTrip(Encoding::kInt8, values);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(std::isnan(decoded[i]), i == bad);
      if (i != bad) {
        ASSERT_NEAR(decoded[i], values[i], std::ldexp(1.0001 / 127, exponent));
      }
    }
    EXPECT_EQ(PeakMagnitude({DataType::kFloat32, Encoding::kInt8},
                            Encoded(Encoding::kInt8, values).data() + 1, values.size()),
              kInfinite);
  }
}

TEST_P(CodecTest, ErrorFeedbackSendsInTheEndWhatInt8AloneWouldRoundAway) {
  const Format format{DataType::kFloat32, Encoding::kInt8};
  std::vector<float> values(1500, 0.001F);
  values[0] = values[1024] = 1;
  std::vector<float> residual(values.size());
  std::vector<float> decoded(values.size());
  std::vector<std::byte> wire(format.Bytes(values.size()));
  double total = 0;
  for (int step = 0; step < 1000; ++step) {
    values[7] = step == 500 ? NAN : 0;
    ASSERT_TRUE(Encode(format, std::as_bytes(std::span(values)).data(), values.size(), wire.data(),
                       residual.data()));
    ASSERT_TRUE(Decode(format, wire.data(), values.size(),
                       std::as_writable_bytes(std::span(decoded)).data()));
    total += decoded.back();
  }
  EXPECT_EQ(RoundTrip(Encoding::kInt8, values).back(), 0);
  EXPECT_NEAR(total, 1, 1.0 / 254);
  EXPECT_EQ(decoded[7], 0);
}

TEST_P(CodecTest, GivesTheSameBitsAsTheBestInstructionSet) {
  std::mt19937 random(3);
  std::vector<float> values = AnyBits(random, 3000);
  std::normal_distribution<float> normal;
  for (int i = 0; i < 50001; ++i) values.push_back(std::ldexp(normal(random), -(i % 44)));
  for (const Encoding encoding : {Encoding::kFp16, Encoding::kBf16, Encoding::kInt8}) {
    hwy::SetSupportedTargetsForTest(GetParam());
    const std::vector<std::byte> ours = Encoded(encoding, values);
    hwy::SetSupportedTargetsForTest(0);
    EXPECT_TRUE(ours == Encoded(encoding, values));
  }
}

TEST_P(CodecTest, FindsAFaultInAnyPlace) {
  for (const Encoding encoding : {Encoding::kNone, Encoding::kFp16, Encoding::kBf16}) {
    for (const size_t place : {0, 15, 16, 1023, 1024, 1090}) {
      std::vector<float> values(1091, 0.5);
      for (const auto& [value, peak] :
           {std::pair{-3.0F, 3.0F}, {NAN, kInfinite}, {-kInfinite, kInfinite}}) {
        values[place] = value;
        EXPECT_EQ(PeakMagnitude({DataType::kFloat32, encoding},
                                Encoded(encoding, values).data() + 1, values.size()),
                  peak);
      }
    }
  }
}

TEST_P(CodecTest, RefusesAScaleThatWouldOverflow) {
  std::vector<std::byte> wire = Encoded(Encoding::kFp16, {1});
  std::memcpy(wire.data() + 1, &kLargest, sizeof kLargest);
  std::array<std::byte, sizeof(float)> plain{};
  EXPECT_FALSE(Decode({DataType::kFloat32, Encoding::kFp16}, wire.data() + 1, 1, plain.data()));
}

TEST_P(CodecTest, CopiesPastTheCacheAtAnyAlignmentAndLength) {
  std::mt19937 random(4);
  const std::vector<float> values = AnyBits(random, 128);
  const std::span from = std::as_bytes(std::span(values));
  for (int trial = 0; trial < 500; ++trial) {
    const std::span part = from.subspan(random() % 64, random() % 400);
    const size_t offset = random() % 64;
    std::vector<std::byte> to(from.size());
    std::vector<std::byte> expected = to;
    Copy(part.data(), part.size(), to.data() + offset, Store::kPastCache);
    std::ranges::copy(part, expected.data() + offset);
    ASSERT_EQ(to, expected);
  }
}

TEST_P(CodecTest, SumsExactlyAsScalarCodeDoes) {
  std::mt19937 random(5);
  std::normal_distribution<float> normal;
  for (const size_t count : {1, 7, 128, 129, 1024, 1025, 3001}) {
    std::vector<std::vector<std::byte>> wires;
    std::vector<Addend> addends;
    std::vector<float> expected(count);
    for (const Encoding encoding :
         {Encoding::kFp16, Encoding::kNone, Encoding::kInt8, Encoding::kBf16}) {
      std::vector<float> values(count);
      for (float& value : values) value = normal(random);
      const float weight = normal(random);
      wires.push_back(Encoded(encoding, values));
      addends.push_back({wires.back().data() + 1, {DataType::kFloat32, encoding}, weight});
      values = RoundTrip(encoding, values);
      // These are two loops, so that the compiler cannot fuse the operations.
      for (float& value : values) value *= weight;
      for (size_t i = 0; i < count; ++i) expected[i] += values[i];
    }
    double squares = 0;
    for (float& value : expected) {
      value /= 0.75F;
      squares += value * value;
    }
    std::vector<float> sum(count);
    const double got = WeightedSum(addends, 0.75, count, sum.data());
    EXPECT_EQ(sum, expected) << count;
    EXPECT_NEAR(got, squares, 1e-6 * squares);
    hwy::SetSupportedTargetsForTest(0);
    EXPECT_EQ(WeightedSum(addends, 0.75, count, sum.data()), got) << count;
    hwy::SetSupportedTargetsForTest(GetParam());
  }
}

TEST_P(CodecTest, TrimsExactlyAsASortDoesAndMeasuresEachAddend) {
  constexpr std::array kEncodings = {Encoding::kFp16, Encoding::kNone, Encoding::kInt8,
                                     Encoding::kBf16};
  std::mt19937 random(6);
  std::normal_distribution<float> normal;
  for (size_t votes = 1; votes <= 35; ++votes) {
    const size_t count = std::array{1, 7, 257, 1100}[random() % 4];
    const size_t zeros = random() % 3 == 0 ? random() % votes : 0;
    const size_t trim = random() % ((votes + 1) / 2);
    std::vector<std::vector<std::byte>> wires;
    std::vector<Addend> addends;
    std::vector<double> squares(votes);
    std::vector<double> expected_squares(votes);
    std::vector<std::vector<float>> columns(count, std::vector<float>(zeros));
    for (size_t term = 0; term + zeros < votes; ++term) {
      // A sum takes the NaN of INT8 for a number, so the addend with a NaN is plain.
      const Encoding encoding = kEncodings.at(term == 1 ? 1 : random() % 4);
      std::vector<float> values(count);
      for (float& value : values) value = normal(random);
      if (term == 1) values.back() = NAN;
      wires.push_back(Encoded(encoding, values));
      const float weight = term % 2 == 0 ? 1 : 0.3F;
      addends.push_back(
          {wires.back().data() + 1, {DataType::kFloat32, encoding}, weight, &squares[term]});
      values = RoundTrip(encoding, values);
      for (size_t i = 0; i < count; ++i) {
        columns[i].push_back(std::isnan(values[i]) ? INFINITY : values[i] * weight);
        expected_squares[term] += values[i] * values[i];
      }
    }
    std::vector<float> expected(count);
    for (size_t i = 0; i < count; ++i) {
      std::ranges::sort(columns[i]);
      for (size_t rank = trim; rank + trim < votes; ++rank) expected[i] += columns[i][rank];
      expected[i] /= static_cast<float>(votes - 2 * trim);
    }
    std::vector<float> mean(count);
    TrimmedMean(addends, zeros, trim, count, mean.data());
    EXPECT_EQ(mean, expected) << votes;
    WeightedSum(addends, 1, count, mean.data());
    for (size_t term = 0; term < addends.size(); ++term) {
      const double twice = 2 * expected_squares[term];
      EXPECT_TRUE(term == 1 ? std::isnan(squares[term])
                            : std::abs(squares[term] - twice) <= 1e-5 * twice)
          << votes << " " << term;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Simd, CodecTest, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace gradwire
