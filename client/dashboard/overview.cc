#include "client/dashboard/overview.h"

#include <algorithm>

namespace gradwire::dashboard {
namespace {

const char* StateOf(const absl::Status& status) {
  if (status.ok()) return "ok";
  if (absl::IsDeadlineExceeded(status)) return "silent";
  return absl::IsUnavailable(status) ? "away" : "refusing";
}

Json DescribeServer(const Reading& reading) {
  Json json = {{"address", reading.address},
               {"state", StateOf(reading.status.status())},
               {"problem", reading.status.status().message()}};
  if (!reading.status.ok()) return json;
  const ServerStatus& status = *reading.status;
  const HostMemory& host = status.host_memory;
  json.update({{"release", status.release},
               {"device", status.device},
               {"limit", host.limit_bytes},
               {"reserved", host.reserved_bytes},
               {"resident", host.resident_bytes},
               {"tableLimit", host.table_limit_bytes},
               {"tableBytes", host.table_bytes}});
  if (status.gpu_memory) {
    json["gpu"] = {{"allocated", status.gpu_memory->allocated_bytes},
                   {"reserved", status.gpu_memory->reserved_bytes}};
  }
  return json;
}

Json DescribeTable(const TableInfo& table, const std::string& name) {
  const auto* queue = std::get_if<QueueSettings>(&table.settings.kind);
  return {{"name", name},
          {"kind", queue != nullptr ? "queue" : "replay"},
          {"dropsOldest", queue != nullptr && queue->drop_oldest},
          {"durable", table.settings.durable},
          {"capacity", table.settings.capacity},
          {"maxBytes", table.settings.max_bytes},
          {"size", table.size},
          {"bytes", table.size_bytes},
          {"added", table.added},
          {"taken", queue != nullptr ? table.removed : table.sampled},
          {"dropped", table.dropped},
          {"droppedOverflow", table.dropped_overflow},
          {"droppedStale", table.dropped_stale},
          {"droppedExpired", table.dropped_expired},
          {"incomplete", table.incomplete},
          {"lent", table.lent},
          {"setAside", table.set_aside}};
}

// There may be a thousand subjects in every poll, so this leaves out whatever is usual.
Json DescribeSubject(const std::string& key, const Subject& subject) {
  const Part& first = subject.parts.front();
  Json json = {{"key", key}, {"rounds", first.closed_rounds}};
  if (const size_t members = subject.Members().size(); members > 0) json["members"] = members;
  if (const OpenRound* open = subject.OldestOpenRound()) json["openFor"] = ToJson(open->age);
  if (subject.parts.size() < subject.ShardCount()) json["lacksShard"] = true;
  if (!subject.is_model()) return json;

  const Metrics& metrics = first.model->metrics;
  json["version"] = first.model->model.version.number;
  for (const char* name : {"reward", "loss"}) {
    if (metrics.contains(name)) json["metric"] = Json::array({name, ToJson(metrics.at(name))});
  }
  if (!std::ranges::all_of(metrics, [](const auto& each) { return std::isfinite(each.second); }))
    json["notFinite"] = true;
  for (const Part& part : subject.parts) {
    if (!part.model->save_error.empty()) json["saveError"] = part.model->save_error;
  }
  return json;
}

}  // namespace

Json Overview(const std::vector<Reading>& readings, const Subjects& subjects) {
  Json json = {{"servers", Json::array()}, {"subjects", Json::array()}, {"tables", Json::array()}};
  for (size_t server = 0; server < readings.size(); ++server) {
    const Reading& reading = readings[server];
    json["servers"].push_back(DescribeServer(reading));
    if (!reading.status.ok()) continue;
    for (const TableInfo& table : reading.status->tables)
      json["tables"].push_back(DescribeTable(table, ShownName(table.name, readings, server)));
  }
  for (const auto& [key, subject] : subjects)
    json["subjects"].push_back(DescribeSubject(key, subject));
  return json;
}

}  // namespace gradwire::dashboard
