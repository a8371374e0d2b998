#include <future>

#include "absl/strings/match.h"
#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

using ClientTest = ServerTest;

TEST_F(ClientTest, APullReplacesRoundedWeightsWithExactOnes) {
  OneTensor weights(0.1F, 5000);
  OptimizerOptions options = PlainSgd();
  options.compression = Encoding::kBf16;
  Optimizer optimizer = client_.NewOptimizer("m", weights.targets(), options).value();
  ASSERT_TRUE(optimizer.Step(OneTensor(0, 5000).sources()).ok());
  EXPECT_FALSE(weights.Holds(0.1F));
  EXPECT_TRUE(optimizer.Pull().value() && weights.Holds(0.1F));
  EXPECT_FALSE(optimizer.Pull().value());
}

TEST_F(ClientTest, NothingOfARoundThatTimedOutStaysInTheResidual) {
  OneTensor uneven(3, 5000);
  uneven.values[0] = 1000;
  AllReduceOptions options{.round = {.size = 2, .timeout = Seconds(0.05)},
                           .compression = Encoding::kInt8};
  EXPECT_EQ(ReasonOf(client_.AllReduce("g", uneven.sources(), options).status()),
            Reason::kRoundTimedOut);
  options.round = {.size = 1};
  const Reduced mean = client_.AllReduce("g", OneTensor(0, 5000).sources(), options).value();
  EXPECT_EQ(mean.tensors.at(0).values<float>()[1], 0);
}

TEST_F(ClientTest, PushesAndPullsTypesTiesAndOddShapes) {
  const std::vector<float> large(1'300'001, 0.25);
  const std::vector<int64_t> count = {(int64_t{1} << 53) + 1};
  const std::vector<double> none;
  const std::vector<TensorView> tensors = {
      View("large", {large.size()}, large),
      View("count", {}, count),
      View("none", {3, 0}, none),
      {{"twin", DataType::kFloat32, {large.size()}, "large"}, {}}};
  for (const Encoding compression : {Encoding::kNone, Encoding::kFp16, Encoding::kBf16}) {
    ASSERT_TRUE(
        client_.Push("m", tensors, {.metadata = {{"k", "v"}}, .compression = compression}).ok());
    const Snapshot pulled = client_.Pull("m", {.compression = compression})->value_or(Snapshot());
    ASSERT_EQ(pulled.tensors.size(), tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) EXPECT_EQ(pulled.tensors[i].spec, tensors[i].spec);
    EXPECT_TRUE(std::ranges::equal(Find(pulled.tensors, "twin")->values<float>(), large));
    EXPECT_TRUE(std::ranges::equal(Find(pulled.tensors, "count")->values<int64_t>(), count));
    EXPECT_EQ(pulled.model.metadata.at("k"), "v");
    EXPECT_FALSE(client_.Pull("m", {.have = pulled.model.version}).value());
  }
}

TEST_F(ClientTest, TrainsAHundredThousandTensors) {
  std::vector<float> weights(100'000, 5);
  std::vector<float> ones(weights.size(), 1);
  std::vector<MutableTensorView> targets;
  std::vector<TensorView> gradients;
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::string name = absl::StrCat("layers.", i, ".attention.projection.weight");
    targets.push_back(MutableView(name, {}, std::span(&weights[i], 1)));
    gradients.push_back(View(name, {}, std::span(&ones[i], 1)));
  }
  ASSERT_TRUE(client_.NewOptimizer("m", targets, PlainSgd()).value().Step(gradients).ok());
  EXPECT_EQ(std::ranges::count(weights, 4), weights.size());
}

TEST_F(ClientTest, APullIntoAnotherModelChangesNothing) {
  const std::vector<float> two = {1, 2};
  ASSERT_TRUE(client_.Push("m", {{View("a", {2}, two), View("b", {2}, two)}}).ok());
  std::vector<float> a = {0, 0};
  std::vector<float> b = {0, 0};
  std::vector<int32_t> integers = {0, 0};
  const MutableTensorView first = MutableView("a", {2}, a);
  const std::vector<std::vector<MutableTensorView>> mismatches = {
      {first},
      {first, MutableView("b", {1, 2}, b)},
      {first, MutableView("b", {2}, integers)},
      {first, {{"b", DataType::kFloat32, {2}, "a"}, {}}},
      {first, MutableView("b", {2}, b), MutableView("c", {2}, integers)}};
  for (const std::vector<MutableTensorView>& targets : mismatches) {
    EXPECT_EQ(ReasonOf(client_.PullInto("m", targets).status()), Reason::kTensorMismatch);
    EXPECT_EQ(a[0], 0);
  }
  ASSERT_TRUE(client_.PullInto("m", mismatches[0], {.names = {"a"}}).ok());
  EXPECT_EQ(a, two);
}

TEST_F(ClientTest, RefusesAViewWithTheWrongNumberOfBytes) {
  const std::vector<float> three(3);
  EXPECT_EQ(ReasonOf(client_.Push("m", {{View("w", {4}, three)}}).status()),
            Reason::kInvalidTensor);
}

TEST_F(ClientTest, TheLoserOfAPushLoadsTheWinner) {
  const Version first = client_.Push("m", OneTensor(0).sources())->model.version;
  OneTensor winner(1);
  OneTensor loser(2);
  EXPECT_TRUE(client_.PushOrLoad("m", winner.targets(), {.expected = first})->accepted);
  const PushResult lost = client_.PushOrLoad("m", loser.targets(), {.expected = first}).value();
  EXPECT_FALSE(lost.accepted);
  EXPECT_EQ(lost.model.version.number, 2);
  EXPECT_TRUE(loser.Holds(1));
}

TEST_F(ClientTest, ALateWorkerLoadsTheWeightsAndJoinsTheElasticRound) {
  OneTensor early(10);
  Optimizer first = client_.NewOptimizer("m", early.targets(), PlainSgd({})).value();
  ASSERT_TRUE(first.Step(OneTensor(1).sources(), {.metrics = {{"loss", 3}}})->applied());
  {
    OneTensor late(0);
    Optimizer second = NewClient().NewOptimizer("m", late.targets(), PlainSgd({})).value();
    EXPECT_TRUE(late.Holds(9));
    EXPECT_EQ(second.members().size(), 2);
    auto other = std::async([&] { return second.Step(OneTensor(6).sources(), {.weight = 3}); });
    EXPECT_EQ(first.Step(OneTensor(2).sources())->round.workers.size(), 2);
    EXPECT_TRUE(other.get()->applied() && late.Holds(4));
  }
  EXPECT_EQ(first.Step(OneTensor(1).sources())->round.workers.size(), 1);
  EXPECT_TRUE(early.Holds(3));
  EXPECT_EQ(client_.History("m")->front().metrics.at("loss"), 3);
}

TEST_F(ClientTest, AWorkerWithOtherSettingsIsRefused) {
  OneTensor weights(0);
  OptimizerOptions options = PlainSgd();
  ASSERT_TRUE(client_.NewOptimizer("m", weights.targets(), options).ok());
  options.training.clip_norm = 1;
  EXPECT_EQ(ReasonOf(client_.NewOptimizer("m", weights.targets(), options).status()),
            Reason::kSettingsConflict);
  options.replace = true;
  EXPECT_EQ(client_.NewOptimizer("m", weights.targets(), options)->training().clip_norm, 1);
}

TEST_F(ClientTest, AWorkerThatTakesNoWeightsPullsThemLater) {
  OneTensor weights(0);
  OptimizerOptions options = PlainSgd();
  options.reply = Reply::kNone;
  Optimizer optimizer = client_.NewOptimizer("m", weights.targets(), options).value();
  ASSERT_TRUE(optimizer.Step(OneTensor(1).sources()).ok());
  EXPECT_TRUE(weights.Holds(0));
  EXPECT_TRUE(optimizer.Pull().value() && weights.Holds(-1));
  EXPECT_FALSE(optimizer.Pull().value());
}

TEST_F(ClientTest, MovesAnOptimizersState) {
  OneTensor first(0);
  OneTensor second(0);
  OptimizerOptions options = PlainSgd();
  options.training.groups[0].algorithm = Sgd{.momentum = 0.5};
  ASSERT_TRUE(
      client_.NewOptimizer("first", first.targets(), options)->Step(OneTensor(8).sources()).ok());
  const Snapshot state = client_.GetOptimizerState("first").value();
  EXPECT_EQ(state.tensors.at(0).spec.name, "momentum_buffer/w");

  Optimizer optimizer = client_.NewOptimizer("second", second.targets(), options).value();
  const std::vector<TensorView> views(state.tensors.begin(), state.tensors.end());
  EXPECT_FALSE(client_.SetOptimizerState("second", views, state.model.version)->accepted);
  EXPECT_TRUE(client_.SetOptimizerState("second", views, optimizer.version())->accepted);
  ASSERT_TRUE(optimizer.Step(OneTensor(0).sources()).ok());
  EXPECT_TRUE(second.Holds(-4));
}

TEST_F(ClientTest, AllReduces) {
  auto other =
      std::async([&] { return NewClient().AllReduce("g", OneTensor(1).sources(), {{2}}); });
  const Reduced mean =
      client_.AllReduce("g", OneTensor(5).sources(), {.round = {2}, .weight = 3}).value();
  EXPECT_EQ(mean.tensors.at(0).values<float>()[0], 4);
  EXPECT_TRUE(other.get()->applied());
  EXPECT_EQ(client_.GetStatus()->groups.at(0).closed_rounds, 1);
}

TEST_F(ClientTest, ReportsTheActivityOfAModelAndOfAGroup) {
  OneTensor weights(0);
  Optimizer optimizer = client_.NewOptimizer("m", weights.targets(), PlainSgd()).value();
  ASSERT_TRUE(optimizer.Step(OneTensor(1).sources()).ok());
  ASSERT_TRUE(NewClient({.worker = "actor"}).Pull("m").ok());
  const Activity activity = client_.ModelActivity("m").value();
  ASSERT_EQ(activity.events.size(), 2);
  EXPECT_EQ(activity.events[0].kind, WorkerEventKind::kJoined);
  EXPECT_EQ(activity.events[1].outcome, Outcome::kApplied);
  EXPECT_EQ(activity.events[1].staleness, 0);
  EXPECT_EQ(client_.ModelActivity("m", activity.events[0].sequence)->events.size(), 1);
  EXPECT_EQ(activity.readers.at(0).worker, "actor");
  EXPECT_EQ(activity.readers.at(0).version, 2);

  ASSERT_TRUE(
      client_.AllReduce("g", weights.sources(), {.round = {1}, .metrics = {{"loss", 3}}}).ok());
  EXPECT_EQ(client_.GroupActivity("g")->rounds.at(0).metrics.at("loss"), 3);
  EXPECT_TRUE(client_.GroupActivity("g", 0, /*after_round=*/1)->rounds.empty());
}

TEST_F(ClientTest, WatchesListsAndDeletes) {
  ASSERT_TRUE(client_.Push("m", {}).ok());
  std::vector<uint64_t> seen;
  EXPECT_TRUE(client_
                  .Watch("m",
                         [&](const ModelInfo& model) {
                           seen.push_back(model.version.number);
                           return seen.size() < 3 && client_.Push("m", {}).ok();
                         })
                  .ok());
  EXPECT_EQ(seen, (std::vector<uint64_t>{1, 2, 3}));
  EXPECT_EQ(client_.ListModels()->at(0).name, "m");
  EXPECT_TRUE(client_.DeleteModel("m").ok());
  EXPECT_EQ(ReasonOf(client_.DeleteModel("m")), Reason::kModelNotFound);
}

TEST_F(ClientTest, CloseEndsABlockedCall) {
  const Client other = NewClient();
  auto blocked = std::async([&] { return other.AllReduce("g", {}, {{2}}).status(); });
  while (client_.GetStatus()->groups.empty()) std::this_thread::yield();
  other.Close();
  EXPECT_TRUE(absl::IsCancelled(blocked.get()));
}

TEST_F(ClientTest, AWorkerLearnsThatItsNameWasTaken) {
  const Membership first = NewClient({.worker = "same"}).JoinGroup("g").value();
  const Membership second = NewClient({.worker = "same"}).JoinGroup("g").value();
  while (first.status().ok()) std::this_thread::yield();
  EXPECT_EQ(ReasonOf(first.status()), Reason::kTakenOver);
  EXPECT_TRUE(second.status().ok());
}

TEST_F(ClientTest, AnElasticAllReduceJoinsItsGroupOnce) {
  const Client other = NewClient();
  const auto mean = [](const Client& client, float value) {
    return client.AllReduce("g", OneTensor(value).sources(), {})
        .value()
        .tensors.at(0)
        .values<float>()[0];
  };
  EXPECT_EQ(mean(client_, 5), 5);
  const Membership own = other.JoinGroup("g").value();
  EXPECT_EQ(own.members().size(), 2);
  std::future<float> theirs = std::async(std::launch::async, mean, other, 1);
  EXPECT_EQ(mean(client_, 3), 2);
  EXPECT_EQ(theirs.get(), 2);
  EXPECT_TRUE(own.status().ok());
}

TEST_F(ClientTest, AnOptimizerMarksTheBuffersOfAModelThatCameFromAFile) {
  std::vector<float> weight = {1};
  std::vector<float> mean = {2};
  std::vector<MutableTensorView> tensors = {MutableView("w", {1}, weight),
                                            MutableView("mean", {1}, mean)};
  ASSERT_TRUE(client_.Push("m", std::vector<TensorView>(tensors.begin(), tensors.end())).ok());
  weight[0] = 7;
  tensors[1].spec.is_buffer = true;
  Optimizer optimizer = client_.NewOptimizer("m", tensors, PlainSgd()).value();
  mean[0] = 4;
  ASSERT_TRUE(optimizer.Step(OneTensor(1).sources()).value().applied());
  EXPECT_EQ(std::pair(weight[0], mean[0]), std::pair(0.0F, 4.0F));
}

}  // namespace
}  // namespace gradwire
