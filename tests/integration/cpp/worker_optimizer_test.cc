// Workers that run an optimizer of their own.
#include <future>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

// SGD with a momentum of 0.5 and a rate of 1.
struct Momentum {
  Momentum(const Client& client, float weight, Training training = {}) : model(weight) {
    training.worker_optimizer = "Momentum";
    const WorkerAlgorithm algorithm{
        .step =
            [this](std::span<const Tensor> gradients, double scale) {
              velocity[0] =
                  velocity[0] / 2 + static_cast<float>(scale) * gradients[0].values<float>()[0];
              model.values[0] -= velocity[0];
            },
        .state = [this] { return std::vector{View("velocity/w", {1}, velocity)}; },
        .load =
            [this](std::span<const Tensor> state) {
              velocity[0] = state.empty() ? 0 : state[0].values<float>()[0];
              return absl::OkStatus();
            }};
    optimizer = std::make_unique<WorkerOptimizer>(
        client.NewWorkerOptimizer("m", model.targets(), algorithm, {.training = training}).value());
  }

  Outcome Step(float gradient) const {
    return optimizer->Step(OneTensor(gradient).sources()).value().outcome;
  }

  OneTensor model;
  std::vector<float> velocity{0};
  std::unique_ptr<WorkerOptimizer> optimizer;
};

void StepBoth(Momentum& first, float its_gradient, Momentum& second, float gradient) {
  auto other = std::async(std::launch::async, [&] { return first.Step(its_gradient); });
  EXPECT_EQ(second.Step(gradient), Outcome::kApplied);
  EXPECT_EQ(other.get(), Outcome::kApplied);
}

using WorkerOptimizerTest = ServerTest;

TEST_F(WorkerOptimizerTest, ALateWorkerAndARestartedJobGetTheWeightsAndTheState) {
  {
    Momentum first(NewClient({.worker = "a"}), 0);
    first.Step(4);
    Momentum late(NewClient({.worker = "b"}), 99);
    EXPECT_EQ(late.optimizer->model().steps, 1);
    EXPECT_EQ(late.optimizer->members(), (std::vector<std::string>{"a", "b"}));
    StepBoth(first, 1, late, 3);
    EXPECT_TRUE(first.model.Holds(-8) && late.model.Holds(-8));
  }
  const Momentum again(client_, 99);
  again.Step(0);
  EXPECT_TRUE(again.model.Holds(-10));
  EXPECT_EQ(client_.History("m").value().size(), 3);
}

TEST_F(WorkerOptimizerTest, TemporaryWeightsDoNotReachTheServer) {
  Momentum worker(NewClient({.worker = "a"}), 0);
  worker.Step(4);
  worker.model.values[0] = 42;
  auto late = std::async(std::launch::async, [&] { return Momentum(client_, 99).model.values[0]; });
  // This gives the server time to ask for a refresh.
  late.wait_for(Seconds(0.5));
  worker.model.values[0] = -4;
  EXPECT_EQ(late.get(), -4);
}

TEST_F(WorkerOptimizerTest, AWorkerThatHasDriftedTakesTheSeniorOnesWeights) {
  Momentum senior(NewClient({.worker = "b"}), 0);
  senior.Step(4);
  Momentum junior(NewClient({.worker = "a"}), 0);
  junior.model.values[0] = 50;
  StepBoth(senior, 2, junior, 2);
  EXPECT_TRUE(senior.model.Holds(-8) && junior.model.Holds(-8));
}

TEST_F(WorkerOptimizerTest, AWorkerThatMissesRoundsCatchesUpAndGradientsAreClipped) {
  const Training training{.round = {.size = 1}, .clip_norm = 1};
  const Momentum fast(NewClient({.worker = "a"}), 0, training);
  const Momentum slow(NewClient({.worker = "b"}), 0, training);
  for (int i = 0; i < 3; ++i) fast.Step(100);
  EXPECT_EQ(slow.Step(7), Outcome::kStale);
  EXPECT_NEAR(slow.model.values[0], -(1 + 1.5 + 1.75), 1e-5);
  fast.Step(0);
  EXPECT_EQ(slow.Step(7), Outcome::kLate);
  EXPECT_EQ(slow.model.values, fast.model.values);
}

}  // namespace
}  // namespace gradwire
