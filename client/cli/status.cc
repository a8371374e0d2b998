// Implements `gradwire status`, which prints a server's state as text tables or as JSON.
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"

namespace gradwire::cli {
namespace {

using Json = nlohmann::ordered_json;

Json ToJson(const std::optional<OpenRound>& round) {
  if (!round) return nullptr;
  return {{"tag", round->tag},         {"age", round->age.count()},
          {"size", round->size},       {"arrived", round->arrived},
          {"awaited", round->awaited}, {"timeout", round->timeout.count()}};
}

Json ToJson(const TableInfo& table) {
  Json settings = {{"capacity", table.settings.capacity},
                   {"max_bytes", table.settings.max_bytes},
                   {"durable", table.settings.durable}};
  if (const auto* replay = std::get_if<ReplaySettings>(&table.settings.kind)) {
    settings["replay"] = {{"alpha", replay->alpha}};
  } else {
    const auto& queue = std::get<QueueSettings>(table.settings.kind);
    settings["queue"] = {{"drop_oldest", queue.drop_oldest},
                         {"group_timeout", queue.group_timeout.count()}};
  }
  return {{"name", table.name},
          {"settings", settings},
          {"size", table.size},
          {"size_bytes", table.size_bytes},
          {"added", table.added},
          {"removed", table.removed},
          {"dropped", table.dropped},
          {"lent", table.lent},
          {"set_aside", table.set_aside},
          {"sampled", table.sampled},
          {"incomplete", table.incomplete},
          {"dropped_overflow", table.dropped_overflow},
          {"dropped_stale", table.dropped_stale},
          {"dropped_expired", table.dropped_expired}};
}

Json ToJson(const ServerStatus& status) {
  const HostMemory& host = status.host_memory;
  Json json = {{"release", status.release},
               {"device", status.device},
               {"threads", status.threads},
               {"open_streams", status.open_streams},
               {"host_memory",
                {{"limit_bytes", host.limit_bytes},
                 {"reserved_bytes", host.reserved_bytes},
                 {"resident_bytes", host.resident_bytes},
                 {"peak_resident_bytes", host.peak_resident_bytes},
                 {"table_limit_bytes", host.table_limit_bytes},
                 {"table_bytes", host.table_bytes}}},
               {"gpu_memory", nullptr},
               {"models", Json::array()},
               {"groups", Json::array()},
               {"tables", Json::array()}};
  if (status.gpu_memory) {
    json["gpu_memory"] = {{"allocated_bytes", status.gpu_memory->allocated_bytes},
                          {"reserved_bytes", status.gpu_memory->reserved_bytes}};
  }
  for (const ModelStatus& entry : status.models) {
    const ModelInfo& model = entry.model;
    json["models"].push_back(
        {{"model",
          {{"name", model.name},
           {"id", model.id},
           {"version", {{"number", model.version.number}, {"epoch", model.version.epoch}}},
           {"kept_versions", model.kept_versions},
           {"steps", model.steps},
           {"schedule", model.schedule},
           {"tensor_count", model.tensor_count},
           {"size_bytes", model.size_bytes},
           {"metadata", model.metadata}}},
         {"configured", entry.configured},
         {"closed_rounds", entry.closed_rounds},
         {"saved_version", entry.saved_version},
         {"save_error", entry.save_error},
         {"saved_age", entry.saved_age ? Json(entry.saved_age->count()) : Json()},
         {"held_versions", entry.held_versions},
         {"subscribers", entry.subscribers},
         {"metrics", entry.metrics},
         {"gradient_norm", entry.gradient_norm ? Json(*entry.gradient_norm) : Json()},
         {"members", entry.members},
         {"evicted", entry.evicted},
         {"open_round", ToJson(entry.open_round)}});
  }
  for (const GroupStatus& group : status.groups) {
    json["groups"].push_back({{"name", group.name},
                              {"members", group.members},
                              {"closed_rounds", group.closed_rounds},
                              {"open_rounds", group.open_rounds},
                              {"oldest_open_round", ToJson(group.oldest_open_round)}});
  }
  for (const TableInfo& table : status.tables) json["tables"].push_back(ToJson(table));
  return json;
}

std::string Describe(const std::optional<OpenRound>& round) {
  if (!round) return "-";
  std::string text = round->tag.empty() ? "" : Quoted(round->tag) + ": ";
  absl::StrAppend(&text, round->arrived.size(),
                  round->size > 0 ? absl::StrCat(" of ", round->size) : "");
  absl::StrAppendFormat(&text, " in after %.1f s", round->age.count());
  if (!round->awaited.empty()) absl::StrAppend(&text, ", waits for ", FormatNames(round->awaited));
  return text;
}

// Returns text such as "12 (8 stale, 4 expired)". The rest were dropped to make room.
std::string DescribeDropped(const TableInfo& table) {
  std::vector<std::string> causes;
  if (table.dropped_stale > 0) causes.push_back(absl::StrCat(table.dropped_stale, " stale"));
  if (table.dropped_expired > 0) causes.push_back(absl::StrCat(table.dropped_expired, " expired"));
  if (causes.empty()) return absl::StrCat(table.dropped);
  return absl::StrCat(table.dropped, " (", absl::StrJoin(causes, ", "), ")");
}

std::string DescribeTables(const ServerStatus& status) {
  std::vector<Row> rows = {{"TABLE", "KIND", "SIZE", "CAPACITY", "BYTES", "LENT", "INCOMPLETE",
                            "ADDED", "REMOVED", "DROPPED", "SET ASIDE"}};
  for (const TableInfo& table : status.tables) {
    const bool is_queue = std::holds_alternative<QueueSettings>(table.settings.kind);
    rows.push_back({table.name, is_queue ? "queue" : "replay", absl::StrCat(table.size),
                    absl::StrCat(table.settings.capacity), FormatBytes(table.size_bytes),
                    is_queue ? absl::StrCat(table.lent) : "-",
                    is_queue ? absl::StrCat(table.incomplete) : "-", absl::StrCat(table.added),
                    absl::StrCat(table.removed), DescribeDropped(table),
                    is_queue ? absl::StrCat(table.set_aside) : "-"});
  }
  return absl::StrCat(Table().Format(rows), "tables hold ",
                      FormatBytes(status.host_memory.table_bytes), " of their ",
                      FormatBytes(status.host_memory.table_limit_bytes), "\n");
}

std::string DescribeSubscribers(const ServerStatus& status) {
  std::vector<Row> rows = {{"SUBSCRIBER", "MODEL", "HOLDS", "BEHIND"}};
  for (const ModelStatus& entry : status.models) {
    const uint64_t newest = entry.model.version.number;
    for (const auto& [worker, version] : entry.subscribers) {
      rows.push_back({worker, entry.model.name, absl::StrCat(version),
                      absl::StrCat(newest - std::min(version, newest))});
    }
  }
  return rows.size() == 1 ? "" : "\n" + Table().Format(rows);
}

std::string Describe(const ServerStatus& status) {
  const HostMemory& host = status.host_memory;
  std::string text = absl::StrFormat(
      "Gradwire %s on %s, %d threads, %d calls open\n"
      "host memory: %s reserved of %s; %s resident, %s at the peak\n",
      status.release, status.device, status.threads, status.open_streams,
      FormatBytes(host.reserved_bytes), FormatBytes(host.limit_bytes),
      FormatBytes(host.resident_bytes), FormatBytes(host.peak_resident_bytes));
  if (status.gpu_memory) {
    absl::StrAppend(&text, "GPU memory: ", FormatBytes(status.gpu_memory->allocated_bytes),
                    " in tensors, ", FormatBytes(status.gpu_memory->reserved_bytes), " reserved\n");
  }
  std::vector<Row> models = {
      {"MODEL", "VERSION", "SAVED", "STEPS", "TENSORS", "SIZE", "MEMBERS", "OPEN ROUND"}};
  for (const ModelStatus& entry : status.models) {
    const ModelInfo& model = entry.model;
    models.push_back({model.name, absl::StrCat(model.version.number),
                      entry.saved_version > 0 ? absl::StrCat(entry.saved_version) : "-",
                      entry.configured ? absl::StrCat(model.steps) : "-",
                      absl::StrCat(model.tensor_count), FormatBytes(model.size_bytes),
                      FormatNames(entry.members), Describe(entry.open_round)});
    if (!entry.save_error.empty())
      absl::StrAppend(&text, "NOT SAVED: ", Printable(entry.save_error), "\n");
  }
  absl::StrAppend(&text, "\n",
                  status.models.empty() ? "No models yet. Start a worker, or run `gradwire push`.\n"
                                        : Table().Format(models));
  for (const ModelStatus& entry : status.models) {
    if (entry.evicted.empty()) continue;
    absl::StrAppend(&text, "evicted from ", entry.model.name, ": ", FormatNames(entry.evicted),
                    "\n");
  }
  absl::StrAppend(&text, DescribeSubscribers(status));
  std::vector<Row> groups = {{"GROUP", "CLOSED", "OPEN", "MEMBERS", "OLDEST OPEN ROUND"}};
  for (const GroupStatus& group : status.groups) {
    groups.push_back({group.name, absl::StrCat(group.closed_rounds),
                      absl::StrCat(group.open_rounds), FormatNames(group.members),
                      Describe(group.oldest_open_round)});
  }
  if (!status.groups.empty()) absl::StrAppend(&text, "\n", Table().Format(groups));
  if (!status.tables.empty()) absl::StrAppend(&text, "\n", DescribeTables(status));
  return text;
}

}  // namespace

absl::Status PrintStatus(const Client& client, bool json) {
  GW_ASSIGN_OR_RETURN(const ServerStatus status, client.GetStatus());
  std::cout << (json ? ToJson(status).dump(2) + "\n" : Describe(status));
  return absl::OkStatus();
}

}  // namespace gradwire::cli
