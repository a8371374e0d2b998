#include <cmath>
#include <future>

#include "absl/strings/match.h"
#include "tests/integration/cpp/fixture.h"
#include "tests/integration/cpp/relay.h"

namespace gradwire {
namespace {

// Several slices on each shard.
constexpr size_t kElements = 400'000;

OneTensor Ramp(float step) {
  OneTensor ramp(0, kElements);
  for (size_t i = 0; i < kElements; ++i) ramp.values[i] = step * static_cast<float>(i % 1009);
  return ramp;
}

// The fixture's own server is the first of two shards.
class ShardsTest : public ServerTest {
 protected:
  Client Sharded(const std::string& worker) const {
    return Connect({address_, second_.address}, {.worker = worker, .retry_timeout = Seconds(10)})
        .value();
  }

  // Two workers take three Adam steps. Both must then hold what this gives.
  static std::vector<float> Train(const Client& a, const Client& b, const std::string& model,
                                  bool overlap, Encoding compression) {
    const auto work = [&](const Client& client, float step) {
      OneTensor weights = Ramp(1);
      const OneTensor gradient = Ramp(step);
      const ParameterGroup adam{.all_remaining = true, .algorithm = Adam{}, .learning_rate = 0.1};
      Optimizer optimizer =
          client
              .NewOptimizer(model, weights.targets(),
                            {.training = {{adam}, {.size = 2, .overlap = overlap}},
                             .compression = compression})
              .value();
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(optimizer.Step(gradient.sources()).value().applied());
      EXPECT_EQ(optimizer.version().number, 4);
      return weights.values;
    };
    auto other = std::async(std::launch::async, work, b, -0.3F);
    std::vector<float> weights = work(a, 0.7F);
    EXPECT_TRUE(weights == other.get());
    return weights;
  }

  const LocalServer second_ = LocalServer::Start().value();
};

TEST_F(ShardsTest, ANanInOnePartKeepsTheWholeContributionOut) {
  const Client client = Sharded("a");
  OneTensor weights(1, kElements);
  OneTensor gradient(1000, kElements);
  gradient.values[0] = NAN;
  Optimizer optimizer = client.NewOptimizer("m", weights.targets(), PlainSgd()).value();
  EXPECT_EQ(optimizer.Step(gradient.sources()).value().outcome, Outcome::kNotFinite);
  EXPECT_TRUE(weights.Holds(1));
  const Reduced reduced = client.AllReduce("g", gradient.sources(), {.round = {.size = 1}}).value();
  EXPECT_EQ(reduced.outcome, Outcome::kNotFinite);
  EXPECT_TRUE(reduced.tensors.empty());
}

// With rows of three elements, the second of these lies across the two shards' border.
constexpr std::array<int64_t, 3> kRows = {0, 341, 681};

TEST_F(ShardsTest, SparseGradientsChangeOnlyTheirRows) {
  const std::vector<float> values = {1, 2, 3, 4, 5, 6, 7, 8, 9};
  const auto rows = RowViews("w", {682, 3}, kRows, values);
  for (const Client& client : {client_, Sharded("a")}) {
    std::vector<float> table(size_t{682} * 3, 1);
    std::vector<float> expected = table;
    Optimizer optimizer = client
                              .NewOptimizer(client.worker() == "a" ? "sharded" : "whole",
                                            {MutableView("w", {682, 3}, table)}, PlainSgd())
                              .value();
    for (int step = 0; step < 3; ++step) {
      if (step == 1) table[30] = expected[30] = 5;
      EXPECT_TRUE(optimizer.Step(rows).value().applied());
      for (size_t i = 0; i < values.size(); ++i) expected[kRows.at(i / 3) * 3 + i % 3] -= values[i];
      EXPECT_EQ(table, expected);
    }
  }
}

TEST_F(ShardsTest, AnAllReduceOfRowsReturnsEveryRowThatWasSent) {
  const std::vector<float> values = {2, 4, 6, 8, 10, 12};
  const auto send = [&](const std::string& worker, size_t first) {
    const auto rows = RowViews("w", {682, 3}, std::span(kRows).subspan(first, 2), values);
    return Sharded(worker).AllReduce("g", rows, {.round = {.size = 2}}).value().tensors;
  };
  auto other = std::async(std::launch::async, send, "b", 1);
  for (const std::vector<Tensor>& result : {send("a", 0), other.get()}) {
    ASSERT_EQ(result.size(), 2);
    EXPECT_TRUE(std::ranges::equal(result[0].values<int64_t>(), kRows));
    EXPECT_TRUE(std::ranges::equal(result[1].values<float>(),
                                   std::vector<float>{1, 2, 3, 5, 7, 9, 4, 5, 6}));
  }
}

TEST_F(ShardsTest, AMedianOutvotesTheWorkerThatTheRecordNames) {
  const auto send = [&](const std::string& worker, float value) {
    const OneTensor sent(value, kElements);
    const RoundPolicy policy{.size = 3, .combine = Combine::kMedian, .max_weight = 0.5};
    return Sharded(worker).AllReduce("g", sent.sources(), {.round = policy}).value();
  };
  auto bad = std::async(std::launch::async, send, "b", 1e6);
  auto other = std::async(std::launch::async, send, "c", 2);
  const Reduced median = send("a", 1);
  EXPECT_TRUE(bad.get().applied() && other.get().applied());
  EXPECT_EQ(std::ranges::count(median.tensors.at(0).values<float>(), 2), kElements);
  EXPECT_EQ(median.round.outliers, std::vector<std::string>{"b"});
  EXPECT_EQ(median.round.weights, std::vector<double>(3, 0.5));
  EXPECT_NEAR(median.round.norms.at(2), 2 * std::sqrt(kElements), 0.01);
}

TEST_F(ShardsTest, TrainingAndItsStateHaveTheBitsOfOneServer) {
  for (const Encoding compression : {Encoding::kNone, Encoding::kFp16, Encoding::kInt8}) {
    const Client a = Sharded("a");
    const std::vector<float> expected =
        Train(NewClient({.worker = "a"}), NewClient({.worker = "b"}), "one", false, compression);
    EXPECT_TRUE(Train(a, Sharded("b"), "m", true, compression) == expected);

    const Snapshot state = client_.GetOptimizerState("one").value();
    const auto same_state = [&] {
      return std::ranges::equal(a.GetOptimizerState("m").value().tensors, state.tensors,
                                [](const Tensor& x, const Tensor& y) {
                                  return x.spec == y.spec && std::ranges::equal(x.bytes, y.bytes);
                                });
    };
    EXPECT_TRUE(same_state());
    const Version version = a.ListModels().value().at(0).version;
    EXPECT_TRUE(a.SetOptimizerState("m", {}, version).value().accepted);
    EXPECT_FALSE(same_state());
    EXPECT_TRUE(
        a.SetOptimizerState(
             "m", std::vector<TensorView>(state.tensors.begin(), state.tensors.end()), version)
            .value()
            .accepted);
    EXPECT_TRUE(same_state());
    EXPECT_TRUE(a.DeleteModel("m").ok() && client_.DeleteModel("one").ok());
  }
}

TEST_F(ShardsTest, AShardThatIsBehindRefusesReadersUntilAWorkerBringsItLevel) {
  const Client client = Sharded("a");
  OneTensor weights(0, kElements);
  Optimizer optimizer = client.NewOptimizer("m", weights.targets(), PlainSgd()).value();
  // As if the first shard alone had closed a round.
  const Metadata stamp = client_.ListModels().value().at(0).metadata;
  ASSERT_TRUE(client_.Push("m@0of2", {}, {.metadata = stamp, .partial = true}).ok());
  EXPECT_EQ(ReasonOf(client.Pull("m").status()), Reason::kShardsDiffer);

  const OneTensor ones(1, kElements);
  EXPECT_EQ(optimizer.Step(ones.sources()).value().outcome, Outcome::kPartial);
  ASSERT_TRUE(client_.Push("m@0of2", {}, {.metadata = stamp, .partial = true}).ok());
  EXPECT_TRUE(optimizer.Pull().value());
  OneTensor read(9, kElements);
  EXPECT_EQ(client.PullInto("m", read.targets()).value().value_or(ModelInfo()).version,
            optimizer.version());
  EXPECT_TRUE(read.values == weights.values);
  EXPECT_TRUE(optimizer.Step(ones.sources()).value().applied());
  EXPECT_TRUE(
      client.Watch("m", [&](const ModelInfo& info) { return info.version != optimizer.version(); })
          .ok());
}

TEST_F(ShardsTest, WrongListsAndWholeModelDecisionsAreRefused) {
  const Client client = Sharded("a");
  const OneTensor ones(1, kElements);
  const Version version = client.Push("m", ones.sources()).value().model.version;
  EXPECT_FALSE(client.Pull("m", {.have = version}).value());
  EXPECT_FALSE(client.Push("m", ones.sources(), {.expected = Version{}}).value().accepted);
  EXPECT_EQ(ReasonOf(client.Push("m", ones.sources(), {.expected = version}).status()),
            Reason::kInvalidRequest);
  const Client swapped = Connect(second_.address + "," + address_).value();
  EXPECT_EQ(ReasonOf(swapped.Push("m", ones.sources()).status()), Reason::kWrongShard);
  EXPECT_EQ(ReasonOf(client_.Pull("m").status()), Reason::kWrongShard);
  ASSERT_TRUE(client_.DeleteModel("m@0of2").ok());
  EXPECT_TRUE(absl::StrContains(
      client.Push("m", ones.sources(), {.expected = Version{}}).status().message(),
      "shard 0 has no part"));
  EXPECT_TRUE(client_.ListModels().value().empty());
}

TEST_F(ShardsTest, AnAllReduceWithOverlapGoesOnAfterAShardRestarts) {
  const auto reduce = [](const Client& client, float value) {
    const OneTensor sent(value, kElements);
    const Reduced mean =
        client.AllReduce("g", sent.sources(), {.round = {.size = 2, .overlap = true}}).value();
    EXPECT_EQ(std::ranges::count(mean.tensors.at(0).values<float>(), 2), kElements);
  };
  // New clients each time, which know nothing of the rounds before.
  for (int round = 0; round < 4; ++round) {
    if (round == 2) RestartServer();
    auto other = std::async(std::launch::async, reduce, Sharded("b"), 1);
    reduce(Sharded("a"), 3);
    other.get();
  }
}

using Int8Test = ServerTest;

TEST_F(Int8Test, NothingOfAnExplodedGradientStaysInTheResidual) {
  OneTensor weights(0, 3);
  OptimizerOptions options = PlainSgd();
  options.compression = Encoding::kInt8;
  Optimizer optimizer = client_.NewOptimizer("m", weights.targets(), options).value();
  OneTensor gradient(0, 3);
  gradient.values = {1e30F, 3.3e29F, INFINITY};
  EXPECT_EQ(optimizer.Step(gradient.sources()).value().outcome, Outcome::kNotFinite);
  gradient.values = {1, 1, 1};
  EXPECT_TRUE(optimizer.Step(gradient.sources()).value().applied());
  EXPECT_TRUE(weights.Holds(-1));
}

TEST_F(Int8Test, SmallGradientsArriveInTheEndAndARetrySendsTheSameBytes) {
  constexpr size_t kSize = 5'000'000;
  OneTensor gradient(0.001F, kSize);
  for (size_t i = 0; i < kSize; i += 1024) gradient.values[i] = 1;
  Relay relay(address_);
  const auto train = [&](const Client& client, const std::string& model, bool cut) {
    OneTensor weights(0, kSize);
    OptimizerOptions options = PlainSgd({.size = 1});
    options.compression = Encoding::kInt8;
    Optimizer optimizer = client.NewOptimizer(model, weights.targets(), options).value();
    for (int step = 0; step < 10; ++step) {
      if (cut) relay.CutAfter(Relay::kUp, 3'000'000);
      EXPECT_TRUE(optimizer.Step(gradient.sources()).value().applied());
    }
    EXPECT_TRUE(client.PullInto(model, weights.targets()).ok());
    return weights.values;
  };
  const std::vector<float> whole = train(client_, "whole", false);
  EXPECT_NEAR(whole.back(), -0.01, 1.0 / 254);
  EXPECT_TRUE(train(Connect(relay.address()).value(), "cut", true) == whole);
  EXPECT_EQ(relay.cuts(), 10);
}

}  // namespace
}  // namespace gradwire
