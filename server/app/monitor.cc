#include "server/app/monitor.h"

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/base/user_input.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/registry.h"

namespace gradwire::server {
namespace {

// Converts the server's status into metrics. They are rebuilt for each scrape, so that a deleted
// model, group or table leaves no series behind.
class StatusMetrics final : public prometheus::Collectable {
 public:
  explicit StatusMetrics(std::function<ServerStatus()> describe) : describe_(std::move(describe)) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    prometheus::Registry registry;
    prometheus::Labels labels;
    const auto add = [&](const std::string& name, const char* help, auto value) {
      const auto set = [&](auto builder) {
        builder.Name("gradwire_" + name)
            .Help(help)
            .Register(registry)
            .Add(labels)
            .Increment(static_cast<double>(value));
      };
      name.ends_with("_total") ? set(prometheus::BuildCounter()) : set(prometheus::BuildGauge());
    };
    const ServerStatus status = describe_();
    const HostMemory& host = status.host_memory;
    add("open_streams", "Open gRPC calls", status.open_streams);
    add("memory_limit_bytes", "--memory-limit", host.limit_bytes);
    add("memory_reserved_bytes", "Bytes counted against --memory-limit", host.reserved_bytes);
    add("memory_resident_bytes", "The process's resident set", host.resident_bytes);
    add("memory_table_limit_bytes", "--table-memory", host.table_limit_bytes);
    add("memory_table_bytes", "Bytes counted against --table-memory", host.table_bytes);
    if (status.gpu_memory) {
      add("gpu_allocated_bytes", "GPU memory that tensors occupy",
          status.gpu_memory->allocated_bytes);
      add("gpu_reserved_bytes", "GPU memory reserved from the driver",
          status.gpu_memory->reserved_bytes);
    }
    for (const ModelStatus& model : status.models) {
      labels = {{"model", model.model.name}};
      add("model_rounds_total", "Rounds that this process has closed", model.closed_rounds);
      add("model_version", "The newest version's number", model.model.version.number);
      add("model_saved_version", "The version that a crash would go back to", model.saved_version);
      add("model_save_failing", "1 if the last checkpoint failed", !model.save_error.empty());
      add("model_members", "Workers with an open Join call", model.members.size());
      add("model_open_round_seconds", "The open round's age",
          model.open_round.value_or(OpenRound()).age.count());
      add("model_steps", "Optimizer steps applied so far", model.model.steps);
      add("model_held_versions", "Versions that only readers keep in memory",
          model.held_versions.size());
      if (model.saved_age) {
        add("model_saved_age_seconds", "The time since the last checkpoint",
            model.saved_age->count());
      }
      if (model.gradient_norm)
        add("model_gradient_norm", "The last step's norm, before clipping", *model.gradient_norm);
      for (const auto& [metric, value] : model.metrics) {
        labels["metric"] = metric;
        add("model_metric", "The newest value of a metric that workers report", value);
      }
    }
    for (const GroupStatus& group : status.groups) {
      labels = {{"group", group.name}};
      add("group_rounds_total", "Closed all-reduces", group.closed_rounds);
      add("group_members", "Workers with an open Join call", group.members.size());
    }
    for (const TableInfo& table : status.tables) {
      labels = {{"table", table.name}};
      add("table_size", "Items or rows in the table", table.size);
      add("table_size_bytes", "Bytes of the table's tensors", table.size_bytes);
      add("table_lent", "Items lent to a consumer", table.lent);
      add("table_set_aside", "Items whose delivery failed too often", table.set_aside);
      add("table_incomplete", "Items whose group is not complete", table.incomplete);
      add("table_added_total", "Items or rows added", table.added);
      add("table_removed_total", "Acknowledged items", table.removed);
      add("table_dropped_total", "Dropped items, or overwritten rows", table.dropped);
      add("table_dropped_overflow_total", "Items or rows dropped to make room",
          table.dropped_overflow);
      add("table_dropped_stale_total", "Items dropped because old weights produced them",
          table.dropped_stale);
      add("table_dropped_expired_total", "Items dropped because their group stayed incomplete",
          table.dropped_expired);
      add("table_sampled_total", "Rows sampled from a replay", table.sampled);
    }
    return registry.Collect();
  }

 private:
  const std::function<ServerStatus()> describe_;
};

}  // namespace

// A connection occupies a thread until it has sent its request. Many threads and a short timeout
// keep a few idle connections from delaying a health probe.
Monitor::Monitor(const std::string& address)
    : exposer_(std::vector<std::string>{"listening_ports", address, "num_threads", "64",
                                        "request_timeout_ms", "1000"}) {}

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(
    const std::string& address, std::shared_ptr<prometheus::Collectable> counters,
    std::function<ServerStatus()> describe) {
  absl::Status refusal = absl::UnavailableError(
      absl::StrCat("cannot use --http-listen ", Quoted(address),
                   ": give a free port of this machine, such as 127.0.0.1:9090"));
  // Require a host, because a bare port would listen on every interface.
  if (!IsAddress(address)) return refusal;
  std::unique_ptr<Monitor> monitor;
  try {
    monitor.reset(new Monitor(address));
  } catch (const std::exception&) {
    return refusal;
  }
  if (describe)
    monitor->sources_ = {std::move(counters), std::make_shared<StatusMetrics>(std::move(describe))};
  for (const auto& source : monitor->sources_)
    monitor->exposer_.RegisterCollectable(source, "/metrics");
  // This endpoint collects nothing, so it answers 200 however busy the models are.
  monitor->exposer_.RegisterCollectable({}, "/healthz");
  monitor->address_ = absl::StrCat(address.substr(0, address.rfind(':')), ":",
                                   monitor->exposer_.GetListeningPorts().at(0));
  return monitor;
}

}  // namespace gradwire::server
