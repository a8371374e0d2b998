// Optimizer::BeginStep and Offer.
#include <chrono>
#include <future>
#include <thread>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

constexpr size_t kLayerSize = 300'000;

// Two layers, whose gradients appear in reverse order, and a buffer.
struct TwoLayers {
  std::vector<MutableTensorView> weights() {
    std::vector views{MutableView("first", {kLayerSize}, first),
                      MutableView("last", {kLayerSize}, last), MutableView("count", {1}, count)};
    views.back().spec.is_buffer = true;
    return views;
  }
  std::vector<TensorView> gradients() const {
    return {View("last", {kLayerSize}, gradient), View("first", {kLayerSize}, gradient)};
  }
  void Compute(float value) {
    ++count[0];
    for (size_t i = 0; i < kLayerSize; ++i) gradient[i] = value / static_cast<float>(1 + i % 7);
  }
  void Backward(Optimizer& optimizer, float value) {
    const std::vector<std::string> order{"last", "first"};
    ASSERT_TRUE(optimizer.BeginStep(order).ok());
    Compute(value);
    for (const TensorView& each : gradients()) optimizer.Offer(each);
  }

  std::vector<float> first = std::vector<float>(kLayerSize);
  std::vector<float> last = first;
  std::vector<float> gradient = first;
  std::vector<float> count = {0};
};

class EarlyStepTest : public ServerTest {};

TEST_F(EarlyStepTest, TheRoundRunsBeforeStepAndCountsOnlyThen) {
  TwoLayers model;
  Optimizer optimizer =
      client_.NewOptimizer("m", model.weights(), PlainSgd({.size = 1, .overlap = true})).value();
  model.Backward(optimizer, 1);
  ASSERT_TRUE(optimizer.Step(model.gradients()).value().applied());
  model.Backward(optimizer, 2);
  while (!client_.GetStatus().value().models.at(0).open_round)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  EXPECT_EQ(model.last[0], -1);
  const auto before_step = std::chrono::system_clock::now();
  const StepResult result = optimizer.Step(model.gradients(), {.metrics = {{"loss", 5}}}).value();
  ASSERT_TRUE(result.applied());
  EXPECT_LT(result.round.closed_at - result.round.duration, before_step);
  EXPECT_EQ(result.round.metrics.at("loss"), 5);
  EXPECT_EQ(model.first[0], -3);
  EXPECT_EQ(model.last[7], -3);
  EXPECT_EQ(model.count[0], 2);
  EXPECT_FALSE(optimizer.BeginStep(std::vector<std::string>{"last", "last"}).ok());
  EXPECT_FALSE(optimizer.BeginStep(std::vector<std::string>{"count"}).ok());
}

TEST_F(EarlyStepTest, ChangesAfterOfferGiveTheBitsOfOrdinarySteps) {
  const LocalServer second = LocalServer::Start().value();
  const std::vector<std::string> addresses{address_, second.address};
  for (const Encoding compression : {Encoding::kNone, Encoding::kInt8}) {
    const auto train = [&](bool overlap, const std::string& worker) {
      TwoLayers model;
      OptimizerOptions options = PlainSgd({.size = 2, .overlap = overlap});
      options.compression = compression;
      const Client client = Connect(addresses, {.worker = worker}).value();
      const std::string name = absl::StrCat("m", overlap, static_cast<int>(compression));
      Optimizer optimizer = client.NewOptimizer(name, model.weights(), options).value();
      for (int step = 0; step < 9; ++step) {
        model.Backward(optimizer, static_cast<float>(step + worker[0]));
        StepOptions terms;
        if (step == 2 && worker == "a") model.gradient.back() += 1;
        if (step == 4 && worker == "b") terms.weight = 3;
        if (step == 5) model.count[0] += 1;
        if (step == 7) model.first[0] = 0;
        EXPECT_TRUE(optimizer.Step(model.gradients(), terms).value().applied());
      }
      return std::vector{model.first, model.last, model.count};
    };
    std::vector<std::vector<std::vector<float>>> runs;
    for (const bool overlap : {true, false}) {
      auto other = std::async(std::launch::async, train, overlap, "a");
      runs.push_back(train(overlap, "b"));
      EXPECT_TRUE(other.get() == runs.back());
    }
    EXPECT_TRUE(runs[0] == runs[1]);
  }
}

TEST_F(EarlyStepTest, ResidualsFromBeforeAPushAreDroppedAsInAnOrdinaryStep) {
  const auto train = [&](const std::string& name, bool early) {
    TwoLayers model;
    const std::vector<MutableTensorView> weights = model.weights();
    OptimizerOptions options = PlainSgd({.size = 1, .overlap = true});
    options.compression = Encoding::kInt8;
    options.reply_encoding = Encoding::kNone;
    Optimizer optimizer = client_.NewOptimizer(name, weights, options).value();
    EXPECT_TRUE(client_.Push(name, std::vector<TensorView>(weights.begin(), weights.end())).ok());
    // This step leaves large residuals, and its reply is the first to show the push.
    model.Compute(64);
    EXPECT_TRUE(optimizer.Step(model.gradients()).value().applied());
    if (early) {
      model.Backward(optimizer, 1);
    } else {
      model.Compute(1);
    }
    EXPECT_TRUE(optimizer.Step(model.gradients()).value().applied());
    return model.first;
  };
  EXPECT_TRUE(train("early", true) == train("ordinary", false));
}

}  // namespace
}  // namespace gradwire
