// DiLoCo from C++, with fragments and a delay.
#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

// A worker whose model has two fragments: first "big", and then "a" with "b".
struct Island {
  Island(const Client& client, uint32_t delay, RoundPolicy round = {}) {
    const Training training{
        .groups = {{.all_remaining = true, .learning_rate = 1}}, .round = round, .fragments = 2};
    std::vector weights{MutableView("b", {1}, b), MutableView("big", {3}, big),
                        MutableView("a", {1}, a)};
    outer = std::make_unique<LocalSteps>(
        client.NewLocalSteps("m", weights, {.outer = {training}, .delay = delay}).value());
  }

  void Train(float change) {
    for (float& value : big) value += change;
    a[0] += change;
    b[0] += change;
    ASSERT_TRUE(outer->NoteStep().ok());
  }
  std::vector<double> Values() const { return {big[0], a[0], b[0]}; }

  std::vector<float> big{0, 0, 0};
  std::vector<float> a{0};
  std::vector<double> b{0};
  std::unique_ptr<LocalSteps> outer;
};

using LocalStepsTest = ServerTest;

TEST_F(LocalStepsTest, FragmentsTakeTurnsAndAreMixedInAfterTheDelay) {
  Island slow(NewClient({.worker = "a"}), 2);
  Island fast(NewClient({.worker = "b"}), 2);
  EXPECT_EQ(fast.outer->members(), (std::vector<std::string>{"a", "b"}));
  const auto train = [&] {
    slow.Train(2);
    fast.Train(6);
  };
  const auto sync = [&] {
    EXPECT_EQ(slow.outer->Sync().value().outcome, Outcome::kAccepted);
    EXPECT_EQ(fast.outer->Sync().value().outcome, Outcome::kAccepted);
  };
  train();
  sync();
  EXPECT_EQ(slow.outer->steps(), 1);
  train();
  EXPECT_EQ(slow.Values(), std::vector<double>({4, 4, 4}));
  train();
  EXPECT_EQ(slow.Values(), std::vector<double>({(6 + 4) / 2.0, 6, 6}));
  EXPECT_EQ(fast.Values(), std::vector<double>({(18 + 4) / 2.0, 18, 18}));
  sync();
  for (Island* island : {&slow, &fast}) {
    ASSERT_TRUE(island->outer->Pull().ok());
    EXPECT_EQ(island->Values(), std::vector<double>({4, 12, 12}));
  }
}

TEST_F(LocalStepsTest, AWorkerThatIsBehindCatchesUpAndKeepsItsOtherFragments) {
  Island first(NewClient({.worker = "a"}), 0, {.timeout = Seconds(0.05)});
  Island late(NewClient({.worker = "b"}), 0, {.timeout = Seconds(0.05)});
  first.Train(1);
  late.Train(5);
  EXPECT_TRUE(first.outer->Sync().value().applied());
  EXPECT_EQ(late.outer->Sync().value().outcome, Outcome::kStale);
  EXPECT_EQ(late.Values(), std::vector<double>({1, 5, 5}));
  EXPECT_TRUE(late.outer->Sync().value().applied());
  EXPECT_EQ(late.outer->steps(), 2);
}

TEST_F(LocalStepsTest, WithTopKAndADelayTheUnsentDriftStaysInTheWeights) {
  OneTensor model(0, 1024);
  LocalStepsOptions options{.outer = PlainSgd({}), .delay = 1};
  options.outer.compression = Encoding::kTopK;
  LocalSteps outer = client_.NewLocalSteps("m", model.targets(), options).value();
  std::ranges::fill(model.values, 10);
  std::fill_n(model.values.begin(), 32, 16);
  ASSERT_TRUE(outer.Sync().ok());
  for (float& value : model.values) value += 1;
  ASSERT_TRUE(outer.NoteStep().ok());
  EXPECT_EQ(model.values[31], 16 + 1);
  EXPECT_EQ(model.values[32], 9 + 1);
  ASSERT_TRUE(outer.Pull().ok());
  EXPECT_EQ(model.values[31], 16);
  EXPECT_EQ(model.values[32], 0);
}

TEST_F(LocalStepsTest, RefusesWhatCannotWork) {
  OneTensor model(0);
  const auto refusal = [&](RoundPolicy round) {
    LocalStepsOptions options{.outer = PlainSgd(round)};
    options.outer.training.fragments = 2;
    return std::string(client_.NewLocalSteps("m", model.targets(), options).status().message());
  };
  EXPECT_TRUE(refusal({}).starts_with("the outer optimizer trains 1 tensors"));
  EXPECT_TRUE(refusal({.size = 1}).starts_with("fragments take turns"));
}

}  // namespace
}  // namespace gradwire
