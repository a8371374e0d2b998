// Encoding::kTopK, on one server and on shards.
#include <cmath>
#include <future>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

constexpr size_t kTopKElements = 10'000;

OneTensor Wave(float frequency) {
  OneTensor wave(0, kTopKElements);
  for (size_t i = 0; i < kTopKElements; ++i)
    wave.values[i] = std::sin(frequency * static_cast<float>(i));
  return wave;
}

class TopKClientTest : public ServerTest {
 protected:
  Client Named(const std::string& worker, bool sharded) const {
    return sharded ? Connect({address_, second_.address}, {.worker = worker}).value()
                   : NewClient({.worker = worker});
  }

  const LocalServer second_ = LocalServer::Start().value();
};

TEST_F(TopKClientTest, WorkersReachTheMinimumWithTheSameBitsOnOneServerAndOnShards) {
  std::vector<std::vector<float>> results;
  for (const bool sharded : {false, true}) {
    const std::string name = sharded ? "cut" : "whole";
    const auto work = [&](const std::string& worker, float frequency) {
      OneTensor weights(0, kTopKElements);
      OneTensor gradient = weights;
      const OneTensor goal = Wave(frequency);
      const Client client = Named(worker, sharded);
      Optimizer optimizer =
          client
              .NewOptimizer(
                  name, weights.targets(),
                  {.training = {{{.all_remaining = true, .learning_rate = 0.015}}, {.size = 2}},
                   .compression = Encoding::kTopK})
              .value();
      for (int step = 0; step < 250; ++step) {
        for (size_t i = 0; i < kTopKElements; ++i)
          gradient.values[i] = weights.values[i] - goal.values[i];
        EXPECT_TRUE(optimizer.Step(gradient.sources()).value().applied());
        if (step == 0) {
          EXPECT_GT(std::ranges::count(weights.values, 0), kTopKElements * 0.93);
        }
      }
      return weights.values;
    };
    auto other = std::async(std::launch::async, work, "b", 0.7F);
    results.push_back(work("a", 0.71F));
    EXPECT_TRUE(results.back() == other.get());
    OneTensor pulled(0, kTopKElements);
    ASSERT_TRUE(Named("c", sharded).PullInto(name, pulled.targets()).ok());
    EXPECT_TRUE(results.back() == pulled.values);
  }
  EXPECT_TRUE(results[0] == results[1]);
  const std::array goals = {Wave(0.7F), Wave(0.71F)};
  double error = 0;
  for (size_t i = 0; i < kTopKElements; ++i)
    error += std::abs(results[0][i] - (goals[0].values[i] + goals[1].values[i]) / 2);
  EXPECT_LT(error / kTopKElements, 0.1);
}

TEST_F(TopKClientTest, AnAllReduceDeliversEverythingInTheEnd) {
  for (const bool sharded : {false, true}) {
    const Client client = Named("a", sharded);
    OneTensor left = Wave(0.3F);
    OneTensor sent = left;
    for (int step = 0; step < 200; ++step, sent = OneTensor(0, kTopKElements)) {
      const Reduced reduced = client
                                  .AllReduce("g", sent.sources(),
                                             {.round = {.size = 1}, .compression = Encoding::kTopK})
                                  .value();
      for (size_t i = 0; i < kTopKElements; ++i)
        left.values[i] -= reduced.tensors.at(0).values<float>()[i];
    }
    for (const float value : left.values) ASSERT_NEAR(value, 0, 1e-3);
  }
}

TEST_F(TopKClientTest, OnlyRoundsWithoutOverlapTakeIt) {
  OneTensor weights = Wave(1);
  const auto refuses = [](const absl::Status& status) {
    return ReasonOf(status) == Reason::kInvalidRequest && status.message().starts_with("topk");
  };
  EXPECT_TRUE(
      refuses(client_.Push("m", weights.sources(), {.compression = Encoding::kTopK}).status()));
  ASSERT_TRUE(client_.Push("m", weights.sources()).ok());
  EXPECT_TRUE(refuses(client_.Pull("m", {.compression = Encoding::kTopK}).status()));
  OptimizerOptions options = PlainSgd({.size = 1, .overlap = true});
  options.compression = Encoding::kTopK;
  EXPECT_TRUE(refuses(client_.NewOptimizer("m", weights.targets(), options).status()));
}

}  // namespace
}  // namespace gradwire
