// Implements `gradwire bench`, which times a server on random data and checks the results.
// docs/benchmarks.md says what each scenario measures.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/client.h"
#include "nlohmann/json.hpp"

namespace gradwire::bench {

// The number of untimed rounds that run before the timed ones.
inline constexpr uint32_t kWarmUp = 2;

// The flags of `gradwire bench`. Worker processes receive the fields that they need as JSON.
struct Options {
  // "train", "failover", "pull", "queue" or "replay".
  std::string scenario = "train";
  std::string model = "resnet50";
  uint32_t workers = 4;
  uint32_t steps = 10;
  std::string compression = "none";
  uint64_t item_bytes = 4 << 20;
  uint64_t rows = 1000000;
  uint64_t row_bytes = 400;
  bool durable = false;
  bool overlap = false;
  // The address of a running server, or of its shards. If empty, Run starts servers as the next
  // four fields describe.
  std::string server;
  uint32_t shards = 1;
  // If not empty, each process runs in its own network namespace, whose name is this prefix and a
  // number. The servers are numbered first, from 0, and then the workers.
  std::string netns_prefix;
  std::string device = "auto";
  std::string memory_limit;

  // The name of the model or table on the server. Run chooses it.
  std::string name;
  // The processes of the servers that Run has started.
  std::vector<pid_t> server_processes;

  bool is_table_scenario() const { return scenario == "queue" || scenario == "replay"; }
  uint32_t rounds() const { return kWarmUp + steps; }
  // In "failover", the last worker is killed while this round, counted from 0, waits for it.
  uint32_t fatal_round() const { return kWarmUp + steps / 2; }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Options, scenario, model, workers, steps, compression, overlap,
                                 server, name, server_processes)
};

// Starts any servers and workers that the scenario needs, runs it, and returns the measurements.
absl::StatusOr<nlohmann::ordered_json> Run(Options options);
// Formats a report from Run as text.
std::string FormatReport(const nlohmann::ordered_json& report);
// Returns the shapes of a benchmark model's tensors as a JSON list.
nlohmann::json ShapesOf(std::string_view model);

// The parts of Run and FormatReport that handle the "queue" and "replay" scenarios.
absl::StatusOr<nlohmann::ordered_json> MeasureTable(const Options& options, const Client& client);
std::string FormatTableReport(const nlohmann::ordered_json& report);

// Returns a quantile of a sorted, non-empty vector. It interpolates between neighboring values, so
// a `fraction` of 0.5 gives the usual median.
double Quantile(const std::vector<double>& sorted, double fraction);

// The body of a worker process, which Run starts as `gradwire bench-worker`.
absl::Status RunWorker();

// Returns the time in seconds on a monotonic clock that all processes on this machine share.
double Now();

}  // namespace gradwire::bench
