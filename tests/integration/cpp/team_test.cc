#include <barrier>
#include <numeric>
#include <thread>

#include "absl/strings/match.h"
#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

// Three ranks on threads. They hold 4, 0 and 2 elements of the tensor "w".
class TeamTest : public ServerTest {
 protected:
  static constexpr std::array<uint64_t, 4> kBounds = {0, 4, 4, 6};

  struct Share {
    Share(uint32_t rank, float first_value)
        : values(kBounds.at(rank + 1) - kBounds.at(rank)),
          view(MutableView("w", {values.size()}, values)) {
      view.spec.part = {{2, 3}, kBounds.at(rank)};
      std::iota(values.begin(), values.end(), first_value + static_cast<float>(kBounds.at(rank)));
    }

    std::vector<float> values;
    MutableTensorView view;
  };

  void OnEveryRank(const std::function<void(Team&, uint32_t)>& work) {
    std::vector<std::string> messages(3);
    std::barrier meeting(3);
    std::vector<std::jthread> ranks;
    ranks.reserve(3);
    for (uint32_t rank = 0; rank < 3; ++rank) {
      ranks.emplace_back([&, rank] {
        const auto gather = [&](const std::string& message) {
          messages[rank] = message;
          meeting.arrive_and_wait();
          std::vector<std::string> all = messages;
          meeting.arrive_and_wait();
          return all;
        };
        const Client client = NewClient({.worker = absl::StrCat("rank-", rank)});
        Team team = client.NewTeam({rank, gather}).value();
        work(team, rank);
      });
    }
  }
};

TEST_F(TeamTest, ATeamPushesStepsAndPullsAsOneWorker) {
  OnEveryRank([&](Team& team, uint32_t rank) {
    const Membership membership = team.JoinModel("m").value();
    Share weights(rank, 10);
    const ModelInfo pushed = team.Push("m", {{weights.view}}, {}).value().model;
    if (rank == 0) {
      EXPECT_TRUE(client_.Configure("m", PlainSgd({}).training).ok());
    }
    const Share gradient(rank, 1);
    const StepResult step = team.Step(pushed, {{gradient.view}}, {{weights.view}}).value();
    EXPECT_EQ(step.round.workers, std::vector<std::string>{"rank-0"});
    EXPECT_EQ(weights.values, std::vector(weights.values.size(), 9.0F));
    const Share pulled(rank, 0);
    EXPECT_EQ(team.PullInto("m", {{pulled.view}}).value().version, step.model.version);
    EXPECT_EQ(pulled.values, weights.values);
  });
  const Tensor whole = client_.Pull("m")->value_or(Snapshot()).tensors.at(0);
  EXPECT_EQ(whole.spec, (TensorSpec{"w", DataType::kFloat32, {2, 3}}));
  EXPECT_EQ(std::ranges::count(whole.values<float>(), 9.0F), 6);
}

TEST_F(TeamTest, AWriteOnOneRankGoesWithTheStepAndOutlivesASkippedOne) {
  OnEveryRank([&](Team& team, uint32_t rank) {
    Share weights(rank, 10);
    ModelInfo held = team.Push("m", {{weights.view}}, {}).value().model;
    if (rank == 0) {
      EXPECT_TRUE(client_.Configure("m", PlainSgd().training).ok());
    }
    const Share gradient(rank, 1);
    if (rank == 2) weights.values[1] = 106;
    for (const double weight : {0, 1, 1})
      held = team.Step(held, {{gradient.view}}, {{weights.view}}, {.weight = weight})->model;
  });
  const Tensor whole = client_.Pull("m")->value_or(Snapshot()).tensors.at(0);
  EXPECT_TRUE(std::ranges::equal(whole.values<float>(), std::array{8, 7, 6, 5, 4, 94}));
}

TEST_F(TeamTest, OtherMemoryOfTheSameNameIsNoWrite) {
  OnEveryRank([&](Team& team, uint32_t rank) {
    const Share first(rank, 10);
    const ModelInfo held = team.Push("m", {{first.view}}, {}).value().model;
    if (rank == 0) {
      EXPECT_TRUE(client_.Configure("m", PlainSgd().training).ok());
    }
    const Share gradient(rank, 1);
    const Share weights(rank, 50);
    EXPECT_TRUE(team.Step(held, {{gradient.view}}, {{weights.view}})->applied());
    EXPECT_EQ(weights.values, std::vector(weights.values.size(), 9.0F));
  });
}

TEST_F(TeamTest, EveryRankGetsTheErrorOfOne) {
  OnEveryRank([&](Team& team, uint32_t rank) {
    Share share(rank, 0);
    share.view.spec.part = {{7}, kBounds.at(rank) + (rank == 2 ? 1 : 0)};
    const absl::Status gap = team.Push("m", {{share.view}}, {}).status();
    EXPECT_TRUE(absl::StrContains(gap.message(), "left a gap")) << gap;
    share.view.spec.part = {{rank == 2 ? 1U : 6U}, kBounds.at(rank)};
    EXPECT_EQ(ReasonOf(team.Push("m", {{share.view}}, {}).status()), Reason::kInvalidTensor);
    EXPECT_EQ(ReasonOf(team.PullInto("m", {}).status()), Reason::kModelNotFound);
  });
}

}  // namespace
}  // namespace gradwire
