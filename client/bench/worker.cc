// A worker process of `gradwire bench`. The parent writes a line of JSON to the worker's standard
// input (<-), and the worker answers with a line on its standard output (->):
//
//   <- its options and rank    -> ready
//   <- go                      -> when each exchange began and ended
//   <- check                   -> the checksum of its weights
#include <ctime>
#include <iostream>

#include "client/bench/bench.h"
#include "client/bench/workload.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/client.h"

namespace gradwire::bench {
namespace {

using nlohmann::json;

absl::StatusOr<json> Hear() {
  std::string line;
  if (!std::getline(std::cin, line))
    return absl::AbortedError("the parent process, gradwire bench, has exited");
  return json::parse(line);
}

absl::Status TellAndWait(const json& message) {
  std::cout << message << '\n' << std::flush;
  return Hear().status();
}

// Returns the processor time that the servers have used so far, in all their threads.
double ServerCpuSeconds(const Options& options) {
  double seconds = 0;
  for (const pid_t process : options.server_processes) {
    clockid_t clock = 0;
    timespec used{};
    if (clock_getcpuclockid(process, &clock) == 0) clock_gettime(clock, &used);
    seconds += static_cast<double>(used.tv_sec) + 1e-9 * static_cast<double>(used.tv_nsec);
  }
  return seconds;
}

// Calls `exchange` once per round, and reports each call's start and end times to the parent.
absl::Status Time(const Options& options, uint32_t rank, const Client& client,
                  const std::function<absl::Status()>& exchange) {
  GW_RETURN_IF_ERROR(TellAndWait("ready"));
  json report;
  double cpu_before = 0;
  for (uint32_t round = 0; round < options.rounds(); ++round) {
    if (options.scenario == "failover" && rank == options.workers - 1 &&
        round == options.fatal_round()) {
      return TellAndWait("waiting to be killed");
    }
    if (rank == 0 && round == options.rounds() / 2) {
      GW_ASSIGN_OR_RETURN(const ServerStatus status, client.GetStatus());
      report["peak_at_half"] = status.host_memory.peak_resident_bytes;
    }
    if (round == kWarmUp) cpu_before = ServerCpuSeconds(options);
    const double began = Now();
    GW_RETURN_IF_ERROR(exchange());
    report["exchanges"].push_back({began, Now()});
  }
  report["server_cpu_seconds"] = ServerCpuSeconds(options) - cpu_before;
  return TellAndWait(report);
}

absl::Status Train(const Options& options, uint32_t rank, const Client& client,
                   const Tensors& weights, Encoding compression) {
  const Tensors gradient(SpecsOf(options.model), rank + 1);
  const std::vector<TensorView> gradients = gradient.sources();
  const ParameterGroup sgd{.all_remaining = true,
                           .algorithm = Sgd{.momentum = kMomentum},
                           .learning_rate = kLearningRate};
  const RoundPolicy policy{.size = options.scenario == "failover" ? 0 : options.workers,
                           .overlap = options.overlap};
  GW_ASSIGN_OR_RETURN(Optimizer optimizer, client.NewOptimizer(options.name, weights.targets(),
                                                               {.training = {{sgd}, policy},
                                                                .compression = compression}));
  return Time(options, rank, client, [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(const StepResult result, optimizer.Step(gradients));
    return result.applied() ? absl::OkStatus()
                            : absl::DataLossError("a step was not applied: " + result.reason);
  });
}

}  // namespace

double Now() { return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

absl::Status RunWorker() {
  GW_ASSIGN_OR_RETURN(const json order, Hear());
  const auto options = order.at("options").get<Options>();
  const auto rank = order.at("rank").get<uint32_t>();
  const Encoding compression = EncodingsByName().at(options.compression);
  GW_ASSIGN_OR_RETURN(const Client client,
                      Connect(options.server, {.worker = absl::StrCat("worker-", rank)}));
  // This seed differs from the model's, so the final check passes only if the weights came from the
  // server.
  const Tensors weights(SpecsOf(options.model), options.workers + 1);
  std::vector<uint32_t> rounds;
  if (options.scenario == "pull") {
    GW_RETURN_IF_ERROR(Time(options, rank, client, [&] {
      return client.PullInto(options.name, weights.targets(), {.compression = compression})
          .status();
    }));
  } else {
    GW_RETURN_IF_ERROR(Train(options, rank, client, weights, compression));
    rounds.assign(options.scenario == "failover" ? options.fatal_round() : options.rounds(),
                  options.workers);
    rounds.resize(options.rounds(), options.workers - 1);
  }
  if (rank == 0) GW_RETURN_IF_ERROR(weights.CheckTrained(rounds, compression));
  return TellAndWait(weights.Checksum());
}

}  // namespace gradwire::bench
