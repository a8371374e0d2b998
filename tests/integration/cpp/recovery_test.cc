// Evictions, rollbacks and limited tokens, as a C++ program meets them.
#include <filesystem>
#include <fstream>

#include "common/base/names.h"
#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

class RecoveryTest : public testing::Test {
 protected:
  RecoveryTest() {
    std::filesystem::create_directory(folder_);
    std::ofstream(folder_ / "tokens") << "owner\nguest contribute worker=guest models=m\n";
    server_ = std::make_unique<LocalServer>(
        LocalServer::Start({"--state-dir=" + (folder_ / "state").string(),
                            "--token-file=" + (folder_ / "tokens").string()})
            .value());
  }
  ~RecoveryTest() override {
    server_.reset();
    std::filesystem::remove_all(folder_);
  }

  Client As(const std::string& token) const {
    return Connect(server_->address, {.token = token}).value();
  }
  static Outcome StepBy(Optimizer& optimizer, float gradient) {
    return optimizer.Step(OneTensor(gradient).sources()).value().outcome;
  }

  const OptimizerOptions momentum_{
      .training = {{{.all_remaining = true, .algorithm = Sgd{.momentum = 0.5}, .learning_rate = 1}},
                   {.size = 1}}};
  const std::filesystem::path folder_ = testing::TempDir() + "gradwire-" + RandomId();
  std::unique_ptr<LocalServer> server_;
};

TEST_F(RecoveryTest, AContributorIsEvictedAndItsStepIsUndoneWithItsMomentum) {
  const Client owner = As("owner");
  const Client guest = As("guest");
  OneTensor ours(0);
  OneTensor theirs(99);
  EXPECT_EQ(ReasonOf(guest.NewOptimizer("m", theirs.targets(), momentum_).status()),
            Reason::kOutOfScope);
  Optimizer good = owner.NewOptimizer("m", ours.targets(), momentum_).value();
  StepBy(good, 4);
  ASSERT_TRUE(owner.Checkpoint("m").ok());
  Optimizer bad = guest.NewOptimizer("m", theirs.targets(), momentum_).value();
  EXPECT_EQ(StepBy(bad, 1e6), Outcome::kApplied);
  EXPECT_EQ(ReasonOf(guest.Rollback("m").status()), Reason::kOutOfScope);

  EXPECT_TRUE(owner.Evict("m", "guest").value());
  EXPECT_EQ(ReasonOf(bad.Step(OneTensor(1).sources()).status()), Reason::kEvicted);
  EXPECT_EQ(owner.GetStatus().value().models[0].evicted, std::vector<std::string>{"guest"});
  EXPECT_EQ(owner.Rollback("m").value().checkpoint.model.steps, 1);
  EXPECT_EQ(StepBy(good, 1e6), Outcome::kStale);
  EXPECT_EQ(StepBy(good, 2), Outcome::kApplied);
  EXPECT_TRUE(ours.Holds(-8));
  EXPECT_EQ(good.steps(), 2);
  EXPECT_TRUE(owner.ListCheckpoints("m").value()[2].undone);
}

TEST_F(RecoveryTest, AfterAShardsCrashAllGoBackToTheirNewestCommonCheckpoint) {
  const ReservedPort port;
  const auto start = [&] {
    return LocalServer::Start({"--state-dir=" + (folder_ / "second").string(),
                               "--token-file=" + (folder_ / "tokens").string()},
                              port.address)
        .value();
  };
  std::optional<LocalServer> second(start());
  const auto connect = [&](const std::string& worker) {
    return Connect({server_->address, port.address}, {.worker = worker, .token = "owner"}).value();
  };
  const Client client = connect("a");
  const OneTensor ones(-1, 8192);
  OneTensor weights(0, 8192);
  std::optional<Optimizer> optimizer =
      client
          .NewOptimizer("m", weights.targets(),
                        {.training = {{{.all_remaining = true, .learning_rate = 1}}, {.size = 1}}})
          .value();
  const auto step_and_crash = [&](int steps) {
    for (int i = 0; i < steps; ++i) ASSERT_TRUE(optimizer->Step(ones.sources())->applied());
    second.reset();
    second.emplace(start());
  };
  ASSERT_TRUE(optimizer->Step(ones.sources())->applied());
  ASSERT_TRUE(client.Checkpoint("m").ok());
  for (const int lost : {0, 3}) {
    step_and_crash(lost);
    EXPECT_EQ(optimizer->Step(ones.sources())->outcome, Outcome::kStale);
    EXPECT_EQ(optimizer->steps(), 1);
    EXPECT_TRUE(weights.Holds(1));
  }

  step_and_crash(3);
  const OptimizerOptions options{.training = optimizer->training()};
  optimizer.reset();
  EXPECT_EQ(connect("b").NewOptimizer("m", weights.targets(), options)->steps(), 1);
  EXPECT_TRUE(weights.Holds(1));
}

}  // namespace
}  // namespace gradwire
