#include "gradwire/torch.h"

#include <torch/cuda.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <sstream>

#include "tests/integration/cpp/fixture.h"

namespace gradwire {
namespace {

namespace optim = torch::optim;

// The parameter is the device that holds the worker's tensors.
class TorchTest : public ServerTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (device_.is_cuda() && !torch::cuda::is_available()) GTEST_SKIP() << "needs a GPU";
  }

  const torch::Device device_{GetParam()};
};

NamedTensors OddLayouts(torch::Device device) {
  const torch::TensorOptions on(device);
  return {{"transposed", torch::randn({3, 5}, on).t()},
          {"strided", torch::randn({4, 6}, on).slice(1, 1, 6, 2)},
          {"channels_last",
           torch::randn({2, 3, 4, 5}, on).contiguous(torch::MemoryFormat::ChannelsLast)},
          {"conjugate", torch::randn({3}, on.dtype(torch::kComplexFloat)).conj()},
          {"bfloat16", torch::randn({}, on.dtype(torch::kBFloat16))},
          {"empty", torch::randn({3, 0}, on)}};
}

TEST_P(TorchTest, AnyLayoutIsASourceAndATarget) {
  const NamedTensors sources = OddLayouts(device_);
  const NamedTensors targets = OddLayouts(device_);
  ASSERT_TRUE(Push(client_, "m", sources).ok());
  ASSERT_TRUE(PullInto(client_, "m", targets).ok());
  const Snapshot pulled = client_.Pull("m")->value_or(Snapshot());
  for (size_t i = 0; i < sources.size(); ++i) {
    EXPECT_TRUE(targets[i].tensor.equal(sources[i].tensor)) << sources[i].name;
    EXPECT_TRUE(ToTorch(pulled.tensors.at(i)).equal(sources[i].tensor.cpu())) << sources[i].name;
  }
}

TEST_P(TorchTest, ACastKeepsTiesAndItsDeltasReachAStridedTarget) {
  const at::Tensor w = torch::randn({50, 40}, device_);
  const NamedTensors ours = {{"w", w}, {"tied", w}, {"steps", torch::arange(3, device_)}};
  const at::Tensor strided = torch::zeros({40, 50}, device_).to(torch::kBFloat16).t();
  const NamedTensors theirs = {{"w", strided}, {"tied", strided}, {"steps", ours[2].tensor * 0}};
  uint64_t moved = 0;
  PullOptions options{.progress = [&](uint64_t /*done*/, uint64_t total) { moved = total; }};
  for (int64_t row = 0; row < 2; ++row) {
    w[row] += 1;
    ASSERT_TRUE(Push(client_, "m", CastFloats(ours, torch::kBFloat16), {.delta = true}).ok());
    options.have = PullInto(client_, "m", theirs, options)->value_or(ModelInfo()).version;
    EXPECT_TRUE(strided.equal(w.to(torch::kBFloat16)) && theirs[2].tensor.equal(ours[2].tensor));
    EXPECT_LE(moved, row == 0 ? 4024 : 200);
  }
}

TEST_P(TorchTest, ASparseTensorIsRefusedByName) {
  const absl::Status status =
      Push(client_, "m", {{"e", torch::eye(2, device_).to_sparse()}}).status();
  EXPECT_EQ(status.message(),
            R"(tensor "e" is sparse: call to_dense(), or make its embedding with sparse(false))");
}

// Batch-norm, and parameters that are tied, transposed, frozen and unused.
struct Net : torch::nn::Module {
  explicit Net(torch::Device device) {
    torch::manual_seed(0);
    linear = register_module("linear", torch::nn::Linear(4, 4));
    norm = register_module("norm", torch::nn::BatchNorm1d(4));
    tied = register_parameter("tied", linear->weight);
    transposed = register_parameter("transposed", torch::randn({2, 4}).t());
    frozen = register_parameter("frozen", torch::randn({2}), /*requires_grad=*/false);
    register_parameter("unused", torch::ones({2}));
    to(device, torch::kDouble);
  }

  void Backward(const torch::Tensor& inputs) {
    zero_grad();
    (norm(linear(inputs).tanh()).matmul(tied).matmul(transposed) + frozen)
        .square()
        .mean()
        .backward();
  }

  std::vector<torch::Tensor> Trainable() const {
    std::vector<torch::Tensor> trainable = parameters();
    trainable.erase(trainable.begin());  // "tied", which torch::optim would step twice
    return trainable;
  }

  torch::nn::Linear linear = nullptr;
  torch::nn::BatchNorm1d norm = nullptr;
  torch::Tensor tied, transposed, frozen;
};

template <typename Local, typename Options>
void ExpectSameAsLocal(const Client& client, torch::Device device, std::string_view model,
                       const Options& options) {
  Net alone(device);
  Net worker(device);
  Local reference(alone.Trainable(), options);
  Local settings(worker.Trainable(), options);
  optim::StepLR reference_schedule(reference, 3, 0.5);
  optim::StepLR schedule(settings, 3, 0.5);
  TorchOptimizer remote = TorchOptimizer::Create(client, model, worker, settings, {}).value();
  for (int step = 0; step < 10; ++step) {
    const torch::Tensor inputs = torch::randn({8, 4}, torch::kDouble).to(device);
    alone.Backward(inputs);
    worker.Backward(inputs);
    reference.step();
    ASSERT_TRUE(remote.Step().value().applied());
    reference_schedule.step();
    schedule.step();
  }
  const NamedTensors expected = StateOf(alone);
  const NamedTensors got = StateOf(worker);
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(got[i].tensor.allclose(expected[i].tensor, 1e-9, 1e-11))
        << model << " " << got[i].name;
  }
}

TEST_P(TorchTest, EveryOptimizerEqualsItsLocalSelf) {
  ExpectSameAsLocal<optim::SGD>(
      client_, device_, "sgd",
      optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.1));
  ExpectSameAsLocal<optim::Adam>(client_, device_, "adam",
                                 optim::AdamOptions(0.1).betas({0.8, 0.9}).amsgrad(true));
  ExpectSameAsLocal<optim::AdamW>(client_, device_, "adamw", optim::AdamWOptions(0.1).eps(1e-3));
  ExpectSameAsLocal<optim::RMSprop>(client_, device_, "rmsprop",
                                    optim::RMSpropOptions(0.01).momentum(0.5).centered(true));
  ExpectSameAsLocal<optim::Adagrad>(
      client_, device_, "adagrad",
      optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(1));
}

TEST_P(TorchTest, ACheckpointThatIsLoadedOntoTheCpuReplacesFetchedState) {
  Net net(device_);
  optim::Adam adam(net.Trainable(), 0.1);
  TorchOptimizer remote = TorchOptimizer::Create(client_, "m", net, adam, {}).value();
  const auto step = [&] {
    net.Backward(torch::randn({8, 4}, torch::kDouble).to(device_));
    ASSERT_TRUE(remote.Step().value().applied());
  };
  step();
  ASSERT_TRUE(remote.FetchState().ok());
  std::stringstream saved;
  torch::save(adam, saved);
  torch::load(adam, saved, torch::kCPU);
  step();
  EXPECT_EQ(remote.steps(), 2);
}

TEST_P(TorchTest, RefusesWhatItCannotRun) {
  Net net(device_);
  optim::LBFGS lbfgs(net.Trainable());
  EXPECT_EQ(ReasonOf(TorchOptimizer::Create(client_, "m", net, lbfgs, {}).status()),
            Reason::kInvalidRequest);
  optim::SGD sgd(net.Trainable(), 0.1);
  TorchOptimizer remote = TorchOptimizer::Create(client_, "m", net, sgd, {}).value();
  net.to(torch::kFloat);
  EXPECT_EQ(ReasonOf(remote.Step().status()), Reason::kTensorMismatch);
}

INSTANTIATE_TEST_SUITE_P(Device, TorchTest, testing::Values("cpu", "cuda"),
                         [](const auto& device) { return device.param; });

}  // namespace
}  // namespace gradwire
