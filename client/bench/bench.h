// `gradwire bench`. docs/benchmarks.md says what each scenario measures.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "gradwire/client.h"
#include "nlohmann/json.hpp"

namespace gradwire::bench {

// Untimed exchanges at the start.
inline constexpr uint32_t kWarmUp = 2;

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
  // Empty: start them, as the next four say.
  std::string server;
  uint32_t shards = 1;
  // Not empty: the servers and then the workers each run in the namespace of this name and a
  // number.
  std::string netns_prefix;
  std::string device = "auto";
  std::string memory_limit;

  // The model's or table's name on the server.
  std::string name;

  bool is_of_table() const { return scenario == "queue" || scenario == "replay"; }
  uint32_t rounds() const { return kWarmUp + steps; }
  // In "failover", the last worker is killed while this round, counted from 0, waits for it.
  uint32_t fatal_round() const { return kWarmUp + steps / 2; }

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(Options, scenario, model, workers, steps, compression, overlap,
                                 server, name)
};

// Starts the processes, and returns the figures.
absl::StatusOr<nlohmann::ordered_json> Run(Options options);
std::string FormatReport(const nlohmann::ordered_json& report);
nlohmann::json ShapesOf(std::string_view model);

absl::StatusOr<nlohmann::ordered_json> MeasureTable(const Options& options, const Client& client);
std::string FormatTableReport(const nlohmann::ordered_json& report);

// Between two values it interpolates, so that 0.5 gives the usual median.
double Quantile(const std::vector<double>& sorted, double fraction);

// One of the processes that Run starts, as `gradwire bench-worker`.
absl::Status RunWorker();

// Seconds on a clock that all processes of this machine share.
double Now();

}  // namespace gradwire::bench
