// Times the arithmetic of one round, from four workers' bytes in host memory to new weights there.
//
//   aggregator_benchmark [DEVICE]
#include <ATen/ops/randn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iostream>
#include <thread>

#include "tests/unit/aggregator/harness.h"

namespace gradwire::server {
namespace {

// As many parameters as ResNet-50.
constexpr int64_t kTensors = 8;
constexpr int64_t kElements = 25'557'032 / kTensors;
constexpr int kWorkers = 4;

double MedianMs(Aggregator& aggregator, size_t threads, const Algorithm& algorithm,
                Encoding encoding) {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> sent;
  std::vector<std::vector<Term>> terms(kTensors);
  for (std::vector<Term>& tensor : terms) {
    weights.push_back(at::randn({kElements}));
    for (int worker = 0; worker < kWorkers; ++worker) {
      sent.push_back(EncodeForWire(at::randn({kElements}), encoding));
      tensor.push_back({BytesOf(sent.back()), {DataType::kFloat32, encoding}});
    }
  }
  SteppedModel model(aggregator, weights, DataType::kFloat32,
                     {{{.algorithm = algorithm, .learning_rate = 0.01}}});
  std::vector<double> times(11);
  for (double& time : times) {
    const auto began = std::chrono::steady_clock::now();
    const std::unique_ptr<Pass> pass = model.StartStep(terms, kWorkers);
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t slice = next++; slice < pass->slice_count(); slice = next++)
        pass->Apply(slice, 1, nullptr);
    };
    std::vector<std::jthread> team(threads);
    for (std::jthread& thread : team) thread = std::jthread(work);
    team.clear();
    pass->Commit();
    time = 1e3 * Seconds(std::chrono::steady_clock::now() - began).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void Report(const std::string& device) {
  const size_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  const std::unique_ptr<Aggregator> aggregator =
      NewTorchAggregator({.device = device, .streams = threads, .sum = kSimdSum});
  for (const auto& [optimizer, algorithm] :
       {std::pair<const char*, Algorithm>{"SGD", Sgd{0.9}}, {"AdamW", AdamW{}}}) {
    for (const auto& [compression, encoding] :
         {std::pair{"none", Encoding::kNone}, {"fp16", Encoding::kFp16}}) {
      std::cout << aggregator->device() << ", " << threads << " threads, " << optimizer
                << ", compression " << compression << ": "
                << MedianMs(*aggregator, threads, algorithm, encoding) << " ms\n";
    }
  }
}

}  // namespace
}  // namespace gradwire::server

int main(int argc, char** argv) try {
  gradwire::server::Report(argc > 1 ? argv[1] : "auto");
} catch (const std::exception& error) {
  std::cerr << "aggregator_benchmark: " << error.what() << '\n';
  return 1;
}
