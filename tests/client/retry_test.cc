#include <csignal>
#include <future>

#include "absl/strings/match.h"
#include "tests/client/fixture.h"
#include "tests/client/relay.h"

namespace gradwire {
namespace {

constexpr size_t kThreeChunks = 1'500'000;

// The connection breaks part-way through the upload, or part-way through the reply.
class CutTest : public ServerTest, public testing::WithParamInterface<Relay::Direction> {
 protected:
  void CutSoon() { relay_.CutAfter(GetParam(), 3'000'000); }

  Relay relay_{address_};
  const Client relayed_ = Connect(relay_.address()).value();
};

TEST_P(CutTest, AStepIsCountedOnceAndTheWorkerIsAMemberAgain) {
  OneTensor weights(0, kThreeChunks);
  Optimizer optimizer = relayed_.NewOptimizer("m", weights.targets(), PlainSgd()).value();
  for (int step = 1; step <= 3; ++step) {
    CutSoon();
    EXPECT_TRUE(optimizer.Step(OneTensor(1, kThreeChunks).sources()).value().applied());
    EXPECT_TRUE(weights.Holds(static_cast<float>(-step)));
    EXPECT_EQ(relay_.cuts(), step);
  }
  while (client_.GetStatus()->models.at(0).members.empty()) std::this_thread::yield();
}

TEST_P(CutTest, AnAllReduceIsCountedOnce) {
  CutSoon();
  const Reduced result =
      relayed_.AllReduce("g", OneTensor(2, kThreeChunks).sources(), {{1}}).value();
  EXPECT_EQ(result.tensors.at(0).values<float>().back(), 2);
  EXPECT_EQ(result.round.number, 1);
  EXPECT_EQ(relay_.cuts(), 1);
}

TEST_P(CutTest, APushAndAPullComeThroughWhole) {
  CutSoon();
  OneTensor pulled(0, kThreeChunks);
  EXPECT_EQ(relayed_.Push("m", OneTensor(7, kThreeChunks).sources()).value().model.version.number,
            1);
  EXPECT_TRUE(relayed_.PullInto("m", pulled.targets()).ok() && pulled.Holds(7));
  EXPECT_EQ(relay_.cuts(), 1);
}

INSTANTIATE_TEST_SUITE_P(Direction, CutTest, testing::Values(Relay::kUp, Relay::kDown));

using OutageTest = ServerTest;

TEST_F(OutageTest, WorkersKeepTheirWeightsWhenTheServerRestartsEmpty) {
  OneTensor trained(0);
  Optimizer optimizer = client_.NewOptimizer("m", trained.targets(), PlainSgd()).value();
  ASSERT_TRUE(optimizer.Step(OneTensor(1).sources()).ok());
  RestartServer();
  EXPECT_EQ(ReasonOf(optimizer.Step(OneTensor(1).sources()).status()), Reason::kModelNotFound);
  OneTensor fresh(50);
  ASSERT_TRUE(NewClient().NewOptimizer("m", fresh.targets(), PlainSgd()).ok());
  EXPECT_EQ(ReasonOf(optimizer.Step(OneTensor(1).sources()).status()), Reason::kModelReplaced);
  EXPECT_EQ(ReasonOf(optimizer.Pull().status()), Reason::kModelReplaced);
  EXPECT_TRUE(trained.Holds(-1));
}

TEST_F(OutageTest, ACallGivesUpOnADeadServerAndNamesIt) {
  const Client impatient = NewClient({.retry_timeout = Seconds(0.3)});
  server_.reset();
  const absl::Status status = impatient.ListModels().status();
  EXPECT_TRUE(absl::IsUnavailable(status) && absl::StrContains(status.message(), address_))
      << status;
}

TEST_F(OutageTest, ACallGivesUpOnAFrozenServer) {
  for (const size_t size : {size_t{1}, 10 * kThreeChunks}) {
    kill(server_->process.id(), SIGCONT);
    const Client impatient = NewClient({.retry_timeout = Seconds(0), .keepalive = Seconds(0.5)});
    ASSERT_EQ(kill(server_->process.id(), SIGSTOP), 0);
    const absl::Status status =
        impatient.AllReduce("g", OneTensor(1, size).sources(), {{2}}).status();
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
  }
}

}  // namespace
}  // namespace gradwire
