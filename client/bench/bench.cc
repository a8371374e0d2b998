#include "client/bench/bench.h"

#include <algorithm>
#include <cmath>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/bench/workload.h"
#include "client/process/network_namespace.h"
#include "client/process/process.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/client.h"

namespace gradwire::bench {
namespace {

using nlohmann::json;

// A simulated host. While a Host lives, this thread and the processes that it starts are in the
// host's network namespace. It is null when no namespaces are used.
using Host = std::unique_ptr<NetworkNamespace>;

absl::StatusOr<Host> HostOf(const Options& options, uint32_t number) {
  if (options.netns_prefix.empty()) return nullptr;
  return NetworkNamespace::Enter(absl::StrCat(options.netns_prefix, number));
}

absl::StatusOr<std::vector<LocalServer>> StartServers(const Options& options) {
  std::vector<LocalServer> servers;
  for (uint32_t shard = 0; shard < options.shards; ++shard) {
    GW_ASSIGN_OR_RETURN(const Host host, HostOf(options, shard));
    std::vector<std::string> flags = {"--device=" + options.device};
    if (!options.memory_limit.empty()) flags.push_back("--memory-limit=" + options.memory_limit);
    if (host) flags.emplace_back("--insecure");
    GW_ASSIGN_OR_RETURN(const std::string address, host ? host->Address() : "127.0.0.1");
    GW_ASSIGN_OR_RETURN(LocalServer server, LocalServer::Start(flags, address + ":0"));
    servers.push_back(std::move(server));
  }
  return servers;
}

absl::StatusOr<std::vector<Process>> StartWorkers(const Options& options) {
  std::vector<Process> workers;
  for (uint32_t rank = 0; rank < options.workers; ++rank) {
    GW_ASSIGN_OR_RETURN(const Host host, HostOf(options, options.shards + rank));
    GW_ASSIGN_OR_RETURN(Process worker, Process::Start({OwnExecutable(), "bench-worker"}));
    worker.WriteLine(json{{"options", options}, {"rank", rank}}.dump());
    workers.push_back(std::move(worker));
  }
  // Each worker prints a line when it is ready. worker.cc describes the protocol.
  GW_RETURN_IF_ERROR(Process::ReadLines(workers).status());
  return workers;
}

void TellAll(const std::vector<Process>& workers, const json& message) {
  for (const Process& worker : workers) worker.WriteLine(message.dump());
}

// Kills the last worker once the open round is waiting only for that worker. Returns the time of
// the kill.
absl::StatusOr<double> KillLast(const Options& options, const Client& client,
                                std::vector<Process>& workers) {
  // The worker prints a line when it has stopped and is waiting to be killed.
  GW_RETURN_IF_ERROR(Process::ReadLines({&workers.back(), 1}).status());
  for (const double deadline = Now() + 600; Now() < deadline;) {
    GW_ASSIGN_OR_RETURN(const ServerStatus status, client.GetStatus());
    if (std::ranges::any_of(status.models, [&](const ModelStatus& model) {
          return WholeName(model.model.name) == options.name && model.open_round &&
                 model.open_round->arrived.size() == options.workers - 1;
        })) {
      const double killed_at = Now();
      // Destroying a Process kills it.
      workers.pop_back();
      return killed_at;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return absl::DeadlineExceededError(
      "the other workers never reached the round in which one is to be killed");
}

absl::Status CheckWeights(std::vector<Process>& workers) {
  TellAll(workers, "check");
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> checksums, Process::ReadLines(workers));
  if (std::ranges::count(checksums, checksums[0]) == std::ssize(checksums)) return absl::OkStatus();
  return absl::DataLossError("the workers hold different weights");
}

absl::StatusOr<nlohmann::ordered_json> Measure(const Options& options, const Client& client) {
  const std::vector<TensorSpec> specs = SpecsOf(options.model);
  GW_ASSIGN_OR_RETURN(const ServerStatus idle, client.GetStatus());
  GW_RETURN_IF_ERROR(client.Push(options.name, Tensors(specs, 0).sources()).status());
  const absl::Cleanup tidy = [&] { client.DeleteModel(options.name).IgnoreError(); };
  GW_ASSIGN_OR_RETURN(const ServerStatus loaded, client.GetStatus());

  GW_ASSIGN_OR_RETURN(std::vector<Process> workers, StartWorkers(options));
  TellAll(workers, "go");
  std::optional<double> killed_at;
  if (options.scenario == "failover") {
    GW_ASSIGN_OR_RETURN(killed_at, KillLast(options, client, workers));
  }
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> lines, Process::ReadLines(workers));
  GW_ASSIGN_OR_RETURN(const ServerStatus after, client.GetStatus());
  GW_ASSIGN_OR_RETURN(const std::vector<RoundRecord> rounds, client.History(options.name));
  GW_RETURN_IF_ERROR(CheckWeights(workers));

  const json first = json::parse(lines[0]);
  std::vector<double> times;
  for (uint32_t round = kWarmUp; round < options.rounds(); ++round) {
    const auto [began, ended] = first["exchanges"][round].get<std::pair<double, double>>();
    times.push_back(1e3 * (ended - began));
  }
  std::ranges::sort(times);
  const double ms = Quantile(times, 0.5);
  const uint64_t moved = BytesOf(specs) * options.workers * (options.scenario == "pull" ? 1 : 2);
  nlohmann::ordered_json report = {
      {"scenario", options.scenario},
      {"model", options.model},
      {"workers", options.workers},
      {"steps", options.steps},
      {"compression", options.compression},
      {"shards", options.shards},
      {"overlap", options.overlap},
      {"device", after.device},
      {"model_bytes", BytesOf(specs)},
      {"ms", ms},
      {"p99_ms", Quantile(times, 0.99)},
      {"gb_per_s", static_cast<double>(moved) / ms / 1e6},
      {"server_idle_bytes", idle.host_memory.resident_bytes},
      {"server_loaded_bytes", loaded.host_memory.resident_bytes},
      {"server_peak_at_half_bytes", first["peak_at_half"].get<uint64_t>()},
      {"server_peak_bytes", after.host_memory.peak_resident_bytes},
      {"rounds_summed_on_arrival",
       std::ranges::count(rounds, true, &RoundRecord::summed_on_arrival)}};
  if (!options.server_processes.empty())
    report["server_cpu_ms"] = 1e3 * first["server_cpu_seconds"].get<double>() / options.steps;
  if (killed_at) {
    double resumed_at = 0;
    for (const std::string& line : lines) {
      resumed_at = std::max(resumed_at,
                            json::parse(line)["exchanges"][options.fatal_round()][1].get<double>());
    }
    report["failover_ms"] = 1e3 * (resumed_at - *killed_at);
  }
  return report;
}

}  // namespace

double Quantile(const std::vector<double>& sorted, double fraction) {
  const double place = fraction * static_cast<double>(sorted.size() - 1);
  return std::lerp(sorted[static_cast<size_t>(place)],
                   sorted[static_cast<size_t>(std::ceil(place))], place - std::floor(place));
}

absl::StatusOr<nlohmann::ordered_json> Run(Options options) {
  if (options.scenario == "failover" && options.workers < 2) {
    return absl::InvalidArgumentError("failover kills a worker, so it needs --workers 2 or more");
  }
  // This process must reach the servers too, so it enters the first worker's namespace. It must do
  // so before gRPC starts its threads, which inherit the namespace.
  GW_ASSIGN_OR_RETURN(const Host own_host, HostOf(options, options.shards));
  std::vector<LocalServer> servers;
  if (options.server.empty()) {
    GW_ASSIGN_OR_RETURN(servers, StartServers(options));
    options.server = absl::StrJoin(servers, ",", [](std::string* text, const LocalServer& server) {
      *text += server.address;
    });
    for (const LocalServer& server : servers)
      options.server_processes.push_back(server.process.id());
  }
  options.shards = std::ranges::count(options.server, ',') + 1;
  options.name = "bench-" + RandomId();
  GW_ASSIGN_OR_RETURN(const Client client, Connect(options.server, {.connect_timeout = Seconds(3),
                                                                    .retry_timeout = Seconds(3)}));
  return options.is_table_scenario() ? MeasureTable(options, client) : Measure(options, client);
}

json ShapesOf(std::string_view model) {
  json shapes;
  for (const TensorSpec& spec : SpecsOf(model)) shapes.push_back(spec.shape);
  return shapes;
}

std::string FormatReport(const nlohmann::ordered_json& report) {
  if (!report.contains("model")) return FormatTableReport(report);
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  const auto bytes = [&](const char* key) { return FormatBytes(report[key].get<uint64_t>()); };
  std::string lines = absl::StrFormat(
      "%s %s (%s) on %s: %g workers, %g steps, compression %s%s%s\n"
      "median       %.3f ms\n"
      "p99          %.3f ms\n"
      "throughput   %.2f GB/s of float32, all workers together\n"
      "server peak  %s, which is %.1f times the model's size above the idle %s\n",
      text("scenario"), text("model"), bytes("model_bytes"), text("device"), number("workers"),
      number("steps"), text("compression"),
      number("shards") > 1 ? absl::StrCat(", ", number("shards"), " shards") : "",
      report["overlap"].get<bool>() ? ", overlap" : "", number("ms"), number("p99_ms"),
      number("gb_per_s"), bytes("server_peak_bytes"),
      (number("server_peak_bytes") - number("server_idle_bytes")) / number("model_bytes"),
      bytes("server_idle_bytes"));
  if (report.contains("failover_ms")) {
    absl::StrAppendFormat(&lines, "failover     %.1f ms from kill -9 to new weights\n",
                          number("failover_ms"));
  }
  return lines + "weights      right, and the same on every worker\n";
}

}  // namespace gradwire::bench
