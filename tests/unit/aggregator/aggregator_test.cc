#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <fstream>
#include <limits>
#include <map>
#include <sstream>

#include "server/aggregator/device.h"
#include "tests/unit/aggregator/harness.h"

namespace gradwire::server {
namespace {

// "simd" is the CPU as the server runs it, and "cpu" is the CPU on ATen alone.
// "emulated" is the CPU with memory of its own, which takes the path that a GPU takes.
class AggregatorTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !WhyNoGpu().empty()) GTEST_SKIP() << WhyNoGpu();
    aggregator_ =
        NewTorchAggregator({.device = GetParam() == "cuda" ? "cuda" : "cpu",
                            .streams = 2,
                            .sum = GetParam() == "simd" ? kSimdSum : nullptr,
                            .trimmed_mean = GetParam() == "simd" ? kSimdTrimmedMean : nullptr,
                            .emulate_device_memory = GetParam() == "emulated",
                            .slice_elements = 2 * kBlockElements});
  }

  std::unique_ptr<Aggregator> aggregator_;
};

// All of this mirrors record.py.
constexpr std::array<int64_t, 4> kSizes = {2500, 7, 1, 1100};
constexpr std::array<double, 3> kWeights = {1, 2, 4};
constexpr int64_t kSteps = 40;

at::Tensor Values(int64_t tensor, int64_t step, int64_t worker, at::ScalarType type) {
  const at::Tensor codes =
      at::arange(kSizes.at(tensor)).mul(7919).add(tensor * 31 + step * 104729 + worker * 1299709);
  return codes.mul(codes).remainder(2003).sub(1001).to(type).div(1024);
}

struct RecordedCase {
  explicit RecordedCase(const std::string& line) {
    std::istringstream words(line);
    words >> name;
    for (std::string key; words >> key;) words >> settings[key];
  }

  double Get(const std::string& key, double otherwise = 0) const {
    return settings.contains(key) ? settings.at(key) : otherwise;
  }

  // Whatever was not recorded keeps Gradwire's default, so that the defaults are tested too.
  template <typename AnyAdam>
  AnyAdam ToAdam(AnyAdam adam) const {
    return {Get("beta1", adam.beta1), Get("beta2", adam.beta2), Get("eps", adam.eps),
            Get("amsgrad") != 0};
  }

  Algorithm ToAlgorithm() const {
    if (name == "SGD") return Sgd{Get("momentum"), Get("dampening"), Get("nesterov") != 0};
    if (name == "Adam") return ToAdam(Adam{});
    if (name == "AdamW") return ToAdam(AdamW{});
    if (name == "Adagrad") {
      return Adagrad{Get("lr_decay"), Get("initial_accumulator_value"), Get("eps", Adagrad{}.eps)};
    }
    return RmsProp{Get("alpha", RmsProp{}.alpha), Get("eps", RmsProp{}.eps), Get("momentum"),
                   Get("centered") != 0};
  }

  Training ToTraining() const {
    Training training{.clip_norm = Get("clip_norm")};
    for (const double rate : {0.01, 0.03}) {
      ParameterGroup group{
          .algorithm = ToAlgorithm(), .learning_rate = rate, .maximize = Get("maximize") != 0};
      if (settings.contains("weight_decay")) group.weight_decay = Get("weight_decay");
      training.groups.push_back(group);
    }
    return training;
  }

  std::string name;
  std::map<std::string, double> settings;
};

at::Tensor Replay(Aggregator& aggregator, const RecordedCase& recorded) {
  const bool wide = recorded.Get("bytes") == 8;
  const at::ScalarType type = wide ? at::kDouble : at::kFloat;
  const DataType dtype = wide ? DataType::kFloat64 : DataType::kFloat32;
  std::vector<at::Tensor> first(kSizes.size());
  for (int64_t tensor = 0; tensor < std::ssize(kSizes); ++tensor)
    first[tensor] = Values(tensor, kSteps, 0, type);
  SteppedModel model(aggregator, first, dtype, recorded.ToTraining());
  for (int64_t step = 0; step < kSteps; ++step) {
    std::vector<at::Tensor> sent;
    std::vector<std::vector<Term>> terms(kSizes.size());
    for (int64_t tensor = 0; tensor < std::ssize(kSizes); ++tensor) {
      for (int64_t worker = 0; worker < std::ssize(kWeights); ++worker) {
        if ((tensor + step) % 4 == 0 || (tensor + step + worker) % 5 == 0) continue;
        sent.push_back(Values(tensor, step, worker, type));
        terms[tensor].push_back({BytesOf(sent.back()), {dtype}, kWeights.at(worker)});
      }
    }
    RunPass(*model.StartStep(terms, recorded.Get("sum") != 0 ? std::nullopt : std::optional(7.0)),
            recorded.Get("clip_norm"));
  }
  return at::cat(model.weights()).to(at::kDouble);
}

TEST_P(AggregatorTest, EveryOptionEqualsTorchOptim) {
  std::ifstream file(RECORDED_CASES);
  int cases = 0;
  for (std::string settings, results; std::getline(file, settings) && std::getline(file, results);
       ++cases) {
    const RecordedCase recorded(settings);
    const at::Tensor got = Replay(*aggregator_, recorded);
    std::istringstream numbers(results);
    double worst = 0;
    for (const double value : std::span(got.data_ptr<double>(), got.numel())) {
      double expected = 0;
      ASSERT_TRUE(numbers >> expected && std::isfinite(value)) << settings;
      worst = std::max(worst, std::abs(value - expected) / (1 + std::abs(expected)));
    }
    EXPECT_LT(worst, recorded.Get("bytes") == 8 ? 1e-11 : 1e-5) << settings;
  }
  EXPECT_EQ(cases, 82);
}

TEST_P(AggregatorTest, DecodesEveryEncodingAtEveryLength) {
  for (const int64_t length : {1, 2, 1023, 1024, 1025, 2048, 2049, 7001}) {
    const at::Tensor values = at::randint(-100, 100, {length}, at::kFloat);
    const at::Tensor fp16 = EncodeForWire(values, Encoding::kFp16);
    const at::Tensor bf16 = EncodeForWire(values, Encoding::kBf16);
    const at::Tensor int8 = EncodeForWire(values, Encoding::kInt8);
    const at::Tensor half = values.to(at::kHalf);
    const at::Tensor sum = at::empty({length}, at::kFloat);
    RunPass(*aggregator_->Combine(
        {{.terms = {{BytesOf(fp16), {DataType::kFloat32, Encoding::kFp16}, 1},
                    {BytesOf(bf16), {DataType::kFloat32, Encoding::kBf16}, 2},
                    {BytesOf(half), {DataType::kFloat16}, 4},
                    {BytesOf(int8), {DataType::kFloat32, Encoding::kInt8}, 16},
                    {BytesOf(values), {DataType::kFloat32}, 8}},
          .elements = static_cast<uint64_t>(length),
          .output = BytesOf(sum)}}));
    EXPECT_TRUE(sum.equal(values.mul(31))) << length;
  }
}

TEST_P(AggregatorTest, TrimsEveryEncodingAndMeasuresEachSeat) {
  constexpr int64_t kLength = 5001;
  const at::Tensor values = at::randint(-100, 100, {5, kLength}, at::kFloat);
  values[3].mul_(1e30);
  values[4].zero_();
  std::vector<at::Tensor> sent;
  std::vector<Term> terms;
  for (const Encoding encoding :
       {Encoding::kFp16, Encoding::kBf16, Encoding::kInt8, Encoding::kNone}) {
    const auto seat = static_cast<uint32_t>(terms.size());
    sent.push_back(EncodeForWire(values[seat], encoding));
    terms.push_back(
        {BytesOf(sent.back()), {DataType::kFloat32, encoding}, seat == 0 ? 0.5 : 1, seat});
  }
  const at::Tensor squares = values.to(at::kDouble).square().sum(1);
  values[0].mul_(0.5);
  const at::Tensor sorted = std::get<0>(values.sort(0));
  const at::Tensor result = at::empty({kLength}, at::kFloat);
  for (const int64_t trim : {0, 1, 2}) {
    const std::unique_ptr<Pass> pass = aggregator_->Combine(
        {{.terms = terms,
          .elements = kLength,
          .output = BytesOf(result),
          .divisor = 5,
          .vote = trim > 0 ? std::optional(Vote{1, static_cast<uint32_t>(trim)}) : std::nullopt}});
    RunPass(*pass);
    EXPECT_TRUE(result.allclose(sorted.narrow(0, trim, 5 - 2 * trim).mean(0))) << trim;
    const std::vector<double> found = pass->SquaresBySeat();
    ASSERT_EQ(found.size(), terms.size());
    for (int64_t seat = 0; seat < std::ssize(found); ++seat)
      EXPECT_NEAR(found[seat] / squares[seat].item<double>(), 1, 1e-4) << trim << " " << seat;
  }
}

TEST_P(AggregatorTest, AMeanIsCorrectlyRounded) {
  for (const auto& [type, dtype] :
       {std::pair{at::kFloat, DataType::kFloat32}, {at::kDouble, DataType::kFloat64}}) {
    const at::Tensor values = at::arange(3000).to(type);
    const at::Tensor mean = at::empty({3000}, type);
    for (const double workers : {3, 7, 49}) {
      RunPass(*aggregator_->Combine({{.terms = {{BytesOf(values), {dtype}, workers}},
                                      .elements = 3000,
                                      .dtype = dtype,
                                      .output = BytesOf(mean),
                                      .divisor = workers}}));
      EXPECT_TRUE(mean.equal(values)) << type << ", " << workers << " workers";
    }
  }
}

TEST_P(AggregatorTest, HalfPrecisionModelsStepFromFloat32Masters) {
  for (const auto& [type, dtype] :
       {std::pair{at::kHalf, DataType::kFloat16}, {at::kBFloat16, DataType::kBFloat16}}) {
    SteppedModel model(*aggregator_, {at::ones({5000}, type)}, dtype,
                       {{{.learning_rate = 0x1p-13}}});
    const at::Tensor gradient = at::ones({5000}, type);
    for (int step = 0; step < 64; ++step)
      RunPass(*model.StartStep({{{BytesOf(gradient), {dtype}}}}, 1));
    EXPECT_TRUE(model.weights()[0].equal(at::full({5000}, 1 - 0x1p-7, type)));
  }
}

TEST_P(AggregatorTest, ClipsAGradientWhoseSquaresOverflow) {
  SteppedModel model(*aggregator_, {at::zeros({4})}, DataType::kFloat32,
                     {.groups = {{.learning_rate = 1}}, .clip_norm = 1});
  const at::Tensor gradient = at::full({4}, 1e30, at::kFloat);
  const std::unique_ptr<Pass> pass = model.StartStep({{{BytesOf(gradient)}}}, 1);
  RunPass(*pass, 1);
  EXPECT_NEAR(pass->GradientNorm(), 2e30, 1e24);
  EXPECT_TRUE(model.weights()[0].allclose(at::full({4}, -0.5, at::kFloat)));
}

TEST_P(AggregatorTest, MeasuresASubnormalGradient) {
  SteppedModel model(*aggregator_, {at::zeros({4}, at::kDouble)}, DataType::kFloat64,
                     {{{.learning_rate = 1}}});
  const double tiny = std::numeric_limits<double>::min() / 1024;
  const at::Tensor gradient = at::full({4}, tiny, at::kDouble);
  const std::unique_ptr<Pass> pass =
      model.StartStep({{{BytesOf(gradient), {DataType::kFloat64}}}}, 1);
  RunPass(*pass);
  EXPECT_EQ(pass->GradientNorm(), 2 * tiny);
}

bool IsFinite(const at::Tensor& values) { return values.isfinite().all().item<bool>(); }

TEST_P(AggregatorTest, AnElementsStepDoesNotDependOnHowTensorsAreCut) {
  if (GetParam() == "emulated") GTEST_SKIP() << "the pieces are not packed";
  const at::Tensor start = at::randn({5003});
  const at::Tensor gradient = at::randn({5003});
  const auto train = [&](const Algorithm& algorithm, int64_t length) {
    SteppedModel model(*aggregator_, start.clone().split(length), DataType::kFloat32,
                       {{{.algorithm = algorithm, .learning_rate = 0.1, .weight_decay = 0.1}}});
    std::vector<std::vector<Term>> terms;
    for (const at::Tensor& part : gradient.split(length)) terms.push_back({{BytesOf(part)}});
    for (int step = 0; step < 3; ++step) RunPass(*model.StartStep(terms, 3));
    return at::cat(model.weights());
  };
  for (const Algorithm& algorithm : {Algorithm(Sgd{0.9}), {AdamW{}}, {RmsProp{}}, {Adagrad{}}})
    EXPECT_TRUE(train(algorithm, 7).equal(train(algorithm, 5003))) << algorithm.index();
}

TEST_P(AggregatorTest, ATermThatChangesAfterItsTrialCannotMakeAStepOverflow) {
  for (const bool clips : {false, true}) {
    for (const float later : {NAN, INFINITY, -3e38F}) {
      SteppedModel model(
          *aggregator_, {at::full({2050}, 3e38, at::kFloat)}, DataType::kFloat32,
          {.groups = {{.algorithm = Sgd{0.9}, .learning_rate = 1}}, .clip_norm = clips ? 1e3 : 0});
      const at::Tensor gradient = at::ones({2050});
      const std::unique_ptr<Pass> pass = model.StartStep({{{BytesOf(gradient)}}}, 1);
      for (size_t slice = 0; slice < pass->slice_count(); ++slice) {
        pass->Measure(slice);
        ASSERT_TRUE(pass->Try(slice, 1, 1));
      }
      gradient.fill_(later);
      RunPass(*pass);
      EXPECT_TRUE(IsFinite(model.weights()[0])) << later;
      // If the momentum is sound, an ordinary step still works.
      gradient.fill_(1e38);
      RunPass(*model.StartStep({{{BytesOf(gradient)}}}, 1));
      EXPECT_TRUE(model.weights()[0].allclose(at::full({2050}, 2e38, at::kFloat))) << later;
    }
  }
}

TEST_P(AggregatorTest, NoBytesInATermMakeAResultNonFinite) {
  constexpr int64_t kLength = 2100;
  for (const auto& [type, dtype] : {std::pair{at::kFloat, DataType::kFloat32},
                                    {at::kDouble, DataType::kFloat64},
                                    {at::kHalf, DataType::kFloat16},
                                    {at::kBFloat16, DataType::kBFloat16}}) {
    SteppedModel model(*aggregator_, {at::ones({kLength}, type)}, dtype,
                       {{{.algorithm = Adam{}, .learning_rate = 1}}});
    for (const Encoding encoding :
         {Encoding::kNone, Encoding::kFp16, Encoding::kBf16, Encoding::kInt8}) {
      // Bytes of 0xFF are NaN in every type, and bytes from 0x7B on are mostly huge.
      for (const auto& [least, most] : {std::pair{0, 0xFF}, {0xFF, 0xFF}, {0x7B, 0x7F}}) {
        const Format format{dtype, encoding};
        const at::Tensor bytes = at::randint(least, most + 1, {8 * kLength + 1}, at::kByte);
        const at::Tensor sent = bytes.clone();
        const Term term{BytesOf(bytes) + (format.has_blocks() ? 1 : 0), format, 2, /*seat=*/0};
        const at::Tensor sum = at::full({kLength}, NAN, type);
        RunPass(*aggregator_->Combine({{.terms = {term, term},
                                        .elements = kLength,
                                        .dtype = dtype,
                                        .output = BytesOf(sum)}}));
        RunPass(*model.StartStep({{term, term}}, 4));
        EXPECT_TRUE(IsFinite(sum) && IsFinite(model.weights()[0]) && bytes.equal(sent))
            << type << ", encoding " << static_cast<int>(encoding) << ", bytes from " << least;
      }
    }
  }
}

TEST_P(AggregatorTest, ANonFiniteValueLeavesTheOtherWorkersValuesInASum) {
  const at::Tensor honest = at::full({3}, 3e38, at::kFloat);
  std::array<float, 3> changed = {NAN, -INFINITY, 3e38};
  for (const bool may_overflow : {false, true}) {
    std::array<float, 3> sum{};
    RunPass(*aggregator_->Combine(
        {{.terms = {{.wire = BytesOf(honest), .seat = 0},
                    {.wire = reinterpret_cast<std::byte*>(changed.data()), .seat = 1}},
          .elements = sum.size(),
          .output = reinterpret_cast<std::byte*>(sum.data()),
          .may_overflow = may_overflow}}));
    const float overflow = may_overflow ? INFINITY : std::numeric_limits<float>::max();
    EXPECT_EQ(sum, (std::array{3e38F, 3e38F, overflow}));
  }
}

TEST_P(AggregatorTest, KeepsStateOnTheGpuIfThereIsOne) {
  constexpr int64_t kElements = 1 << 20;
  const uint64_t before = aggregator_->gpu_memory().value_or(GpuMemory()).allocated_bytes;
  const SteppedModel model(*aggregator_, {at::zeros({kElements})}, DataType::kFloat32,
                           {{{.algorithm = Adam{}, .learning_rate = 1}}});
  EXPECT_EQ(aggregator_->gpu_memory().value_or(GpuMemory()).allocated_bytes - before,
            GetParam() == "cuda" ? 3 * kElements * sizeof(float) : 0);
}

TEST_P(AggregatorTest, GivesGpuMemoryBackWithTheOptimizer) {
  const auto reserved = [&] {
    return aggregator_->gpu_memory().value_or(GpuMemory()).reserved_bytes;
  };
  const uint64_t before = reserved();
  {
    const SteppedModel model(*aggregator_, {at::zeros({1 << 24})}, DataType::kFloat32,
                             {{{.algorithm = Adam{}, .learning_rate = 1}}});
  }
  EXPECT_LE(reserved(), before);
}

TEST_P(AggregatorTest, GivesGpuMemoryBackIfAModelDoesNotFit) {
  if (GetParam() != "cuda") GTEST_SKIP() << "needs a GPU";
  const uint64_t before = aggregator_->gpu_memory().value_or(GpuMemory()).reserved_bytes;
  const TensorSpec fits{"fits", DataType::kFloat32, {1 << 26}};
  const TensorSpec huge{"huge", DataType::kFloat32, {uint64_t{1} << 40}};
  const std::vector<Parameter> parameters = {{&fits, fits.shape[0]}, {&huge, huge.shape[0]}};
  const std::unique_ptr<Optimizer> optimizer = aggregator_->NewOptimizer();
  EXPECT_THROW(optimizer->Prepare(parameters, {{{.learning_rate = 1}}}), DeviceFull);
  EXPECT_LE(aggregator_->gpu_memory().value_or(GpuMemory()).reserved_bytes, before);
}

TEST(WithAtenTest, TheDriverRunningOutOfMemoryIsAFullDevice) {
  const auto fail_with = [](int32_t code) {
    WithAten([&] { throw c10::AcceleratorError({"test", __FILE__, __LINE__}, code, "failed"); });
  };
  EXPECT_THROW(fail_with(2), DeviceFull);
  try {
    fail_with(1);
  } catch (const std::runtime_error& error) {
    EXPECT_EQ(dynamic_cast<const DeviceFull*>(&error), nullptr);
  }
}

INSTANTIATE_TEST_SUITE_P(Device, AggregatorTest, testing::Values("simd", "cpu", "emulated", "cuda"),
                         [](const auto& device) { return device.param; });

}  // namespace
}  // namespace gradwire::server
