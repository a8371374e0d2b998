#include "server/storage/checkpoint_json.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"

namespace gradwire {

template <>
struct StrictSerializer<Seconds> {
  static void to_json(StrictJson& json, Seconds time) { json = time.count(); }
  static void from_json(const StrictJson& json, Seconds& time) {
    time = Seconds(json.get<double>());
  }
};

template <>
struct StrictSerializer<Algorithm> {
  // In the order of Algorithm's alternatives.
  static constexpr std::array kKeys = {"sgd", "adam", "adamw", "rmsprop", "adagrad"};
  static void to_json(StrictJson& json, const Algorithm& value) {
    json = server::Tagged(value, kKeys);
  }
  static void from_json(const StrictJson& json, Algorithm& value) {
    value = server::Untagged<Algorithm>(json, kKeys);
  }
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ParameterGroup, names, all_remaining, algorithm, learning_rate,
                                   weight_decay, maximize)

// Format 1 lacks the last three keys.
template <>
struct StrictSerializer<RoundPolicy> {
  static void to_json(StrictJson& json, const RoundPolicy& policy) {
    json = {{"size", policy.size},         {"min_size", policy.min_size},
            {"timeout", policy.timeout},   {"sum", policy.sum},
            {"overlap", policy.overlap},   {"combine", static_cast<uint8_t>(policy.combine)},
            {"max_norm", policy.max_norm}, {"max_weight", policy.max_weight}};
  }
  static void from_json(const StrictJson& json, RoundPolicy& policy) {
    policy = {json.at("size"),
              json.at("min_size"),
              json.at("timeout").get<Seconds>(),
              json.at("sum"),
              json.at("overlap"),
              static_cast<Combine>(json.value("combine", uint8_t{0})),
              json.value("max_norm", 0.0),
              json.value("max_weight", 0.0)};
  }
};

// Format 1 lacks the last three keys here too.
template <>
struct StrictSerializer<Training> {
  static void to_json(StrictJson& json, const Training& training) {
    json = {{"groups", training.groups},
            {"round", training.round},
            {"max_staleness", training.max_staleness},
            {"clip_norm", training.clip_norm},
            {"max_steps", training.max_steps},
            {"worker_optimizer", training.worker_optimizer},
            {"sparse_steps", training.sparse_steps},
            {"fragments", training.fragments}};
  }
  static void from_json(const StrictJson& json, Training& training) {
    json.at("groups").get_to(training.groups);
    json.at("round").get_to(training.round);
    json.at("max_staleness").get_to(training.max_staleness);
    json.at("clip_norm").get_to(training.clip_norm);
    json.at("max_steps").get_to(training.max_steps);
    training.worker_optimizer = json.value("worker_optimizer", "");
    training.sparse_steps = json.value("sparse_steps", false);
    training.fragments = json.value("fragments", 0U);
  }
};

}  // namespace gradwire

namespace gradwire::server {
namespace {

// Stores a NaN or an infinity as a string. JSON has no such numbers, but a loss may be either.
Json AnyNumber(double value) {
  return std::isfinite(value) ? Json(value) : Json(absl::StrCat(value));
}

double NumberOf(const Json& json) {
  return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
}

Json ToJson(const Metrics& metrics) {
  Json json = Json::object();
  for (const auto& [name, value] : metrics) json[name] = AnyNumber(value);
  return json;
}

Metrics MetricsOf(const Json& json) {
  Metrics metrics;
  for (const auto& [name, value] : json.items()) metrics[name] = NumberOf(value);
  return metrics;
}

Json ToJson(const RoundRecord& record) {
  Json norms = Json::array();
  for (const double norm : record.norms) norms.push_back(AnyNumber(norm));
  return {{"number", record.number},
          {"closed_at_ns", std::chrono::nanoseconds(record.closed_at.time_since_epoch()).count()},
          {"duration", record.duration.count()},
          {"workers", record.workers},
          {"total_weight", record.total_weight},
          {"metrics", ToJson(record.metrics)},
          {"gradient_norm", record.gradient_norm ? AnyNumber(*record.gradient_norm) : Json()},
          {"summed_on_arrival", record.summed_on_arrival},
          {"partial_workers", record.partial_workers},
          {"weights", record.weights},
          {"norms", std::move(norms)},
          {"outliers", record.outliers}};
}

RecordPtr RecordOf(const Json& json) {
  auto record = std::make_shared<RoundRecord>(
      RoundRecord{.number = json.at("number"),
                  .closed_at = std::chrono::system_clock::time_point(
                      std::chrono::nanoseconds(json.at("closed_at_ns").get<int64_t>())),
                  .duration = Seconds(json.at("duration").get<double>()),
                  .workers = json.at("workers"),
                  .total_weight = json.at("total_weight"),
                  .summed_on_arrival = json.at("summed_on_arrival"),
                  .partial_workers = json.at("partial_workers")});
  record->metrics = MetricsOf(json.at("metrics"));
  if (const Json& norm = json.at("gradient_norm"); !norm.is_null())
    record->gradient_norm = NumberOf(norm);
  if (!json.contains("norms")) return record;
  json.at("weights").get_to(record->weights);
  json.at("outliers").get_to(record->outliers);
  record->norms.reserve(record->weights.size());
  for (const Json& norm : json.at("norms")) record->norms.push_back(NumberOf(norm));
  return record;
}

Json ToJson(const std::optional<SavedRound>& round) {
  if (!round) return nullptr;
  Json json = {{"seats", Json::array()}, {"folded", Json::array()}};
  for (const SavedRound::Seat& seat : round->seats) {
    json["seats"].push_back({{"worker", seat.who.worker},
                             {"request_id", seat.who.id},
                             {"client", seat.who.client},
                             {"sequence", seat.who.sequence},
                             {"weight", seat.who.weight},
                             {"metrics", ToJson(seat.who.metrics)},
                             {"outcome", seat.disposition.outcome},
                             {"reason", seat.disposition.reason},
                             {"waits", seat.waits},
                             {"groups", seat.groups},
                             {"seniority", seat.seniority},
                             {"schedule", seat.schedule},
                             {"peak", AnyNumber(seat.peak)},
                             {"claimed_weight", seat.claimed_weight},
                             {"squares", AnyNumber(seat.squares)}});
  }
  for (const auto& [place, is_write, weight] : round->folded)
    json["folded"].push_back(Json::array({place, is_write, weight}));
  return json;
}

std::optional<SavedRound> RoundOf(const Json& json) {
  if (json.is_null()) return std::nullopt;
  SavedRound round;
  for (const Json& seat : json.at("seats")) {
    const RequestId request{seat.at("worker"), seat.at("request_id"), seat.at("client"),
                            seat.at("sequence")};
    round.seats.push_back(
        {.who = {request, seat.at("weight"), MetricsOf(seat.at("metrics"))},
         .disposition = {seat.at("outcome"), seat.at("reason")},
         .waits = seat.at("waits"),
         .groups = seat.at("groups"),
         .seniority = seat.at("seniority"),
         .schedule = seat.at("schedule").get<Schedule>(),
         .peak = NumberOf(seat.at("peak")),
         .claimed_weight = NumberOf(seat.value("claimed_weight", seat.at("weight"))),
         .squares = NumberOf(seat.value("squares", Json(0)))});
  }
  for (const Json& folded : json.at("folded"))
    round.folded.push_back({folded.at(0), folded.at(1), folded.at(2)});
  return round;
}

// Parses one row of a request log. The row ends with the sender, at index `sender_at`, and the
// sequence number. Rows in format 1 lack both.
template <typename Entry>
Entry EntryOf(const Json& row, size_t sender_at, decltype(Entry::value) value) {
  if (row.size() <= sender_at) return {row.at(0), "", 0, std::move(value)};
  return {row.at(0), row.at(sender_at), row.at(sender_at + 1), std::move(value)};
}

}  // namespace

Json StateOf(const Checkpoint& checkpoint) {
  Json history = Json::array();
  for (const RecordPtr& record : checkpoint.history) history.push_back(ToJson(*record));
  Json counted = Json::array();
  for (const auto& [key, sender, sequence, request] : checkpoint.counted.entries) {
    counted.push_back(Json::array({key, request.round, request.disposition.outcome,
                                   request.disposition.reason, sender, sequence}));
  }
  const Model::Saved& model = checkpoint.model;
  Json pushes = Json::array();
  for (const auto& [key, sender, sequence, answer] : model.pushes.entries)
    pushes.push_back(Json::array({key, answer, sender, sequence}));
  Json undone = Json::array();
  for (const auto& [target, rollback] : checkpoint.lineage.undone)
    undone.push_back(Json::array({target, rollback}));
  return {{"model", model.info},
          {"evicted", checkpoint.evictions.workers},
          {"vacant_seats", checkpoint.evictions.vacant_seats},
          {"undone", std::move(undone)},
          {"rollback_round", checkpoint.lineage.rollback_round},
          {"schedule", model.info.schedule},
          {"pushed_at", model.pushed_at},
          {"keep_versions", model.keep},
          {"pushes", std::move(pushes)},
          {"pushes_horizon", model.pushes.horizon},
          {"training", checkpoint.training},
          {"next_training", checkpoint.next_training},
          {"history", std::move(history)},
          {"counted", std::move(counted)},
          {"counted_horizon", checkpoint.counted.horizon},
          {"workers_write", checkpoint.workers_write},
          {"open_round", ToJson(checkpoint.round)}};
}

Checkpoint CheckpointOf(const Json& state) {
  Checkpoint checkpoint{
      .model = {state.at("model"), state.at("pushed_at"), state.at("keep_versions")},
      .training = state.at("training").get<std::optional<Training>>(),
      .next_training = state.at("next_training").get<std::optional<Training>>()};
  if (state.contains("schedule"))
    checkpoint.model.info.schedule = state.at("schedule").get<Schedule>();
  for (const Json& record : state.at("history")) checkpoint.history.push_back(RecordOf(record));
  for (const Json& row : state.at("pushes")) {
    checkpoint.model.pushes.entries.push_back(
        EntryOf<RequestLog<ModelInfo>::Entry>(row, 2, row.at(1)));
  }
  for (const Json& row : state.at("counted")) {
    checkpoint.counted.entries.push_back(
        EntryOf<CountedRequests::Entry>(row, 4, {{row.at(2), row.at(3)}, row.at(1)}));
  }
  checkpoint.evictions = {state.value("evicted", std::set<std::string>()),
                          state.value("vacant_seats", size_t{0})};
  for (const Json& gap : state.value("undone", Json::array()))
    checkpoint.lineage.undone.push_back({gap.at(0), gap.at(1)});
  checkpoint.lineage.rollback_round = state.value("rollback_round", uint64_t{0});
  checkpoint.model.pushes.horizon = state.value("pushes_horizon", uint64_t{0});
  checkpoint.counted.horizon = state.value("counted_horizon", uint64_t{0});
  checkpoint.workers_write = state.value("workers_write", false);
  checkpoint.round = RoundOf(state.value("open_round", Json()));
  return checkpoint;
}

KeptCheckpoint Summarize(const Checkpoint& checkpoint) {
  KeptCheckpoint summary{checkpoint.model.info};
  if (checkpoint.history.empty()) return summary;
  summary.round = checkpoint.history.back()->number;
  // The checkpoint that a rollback writes does not hold the result of the last round.
  if (summary.round > checkpoint.lineage.rollback_round)
    summary.metrics = checkpoint.history.back()->metrics;
  return summary;
}

Json SummaryToJson(const KeptCheckpoint& summary) {
  const auto saved_at = summary.saved_at.value_or(std::chrono::system_clock::time_point());
  return {{"model", summary.model},
          {"schedule", summary.model.schedule},
          {"round", summary.round},
          {"saved_at_ns", std::chrono::nanoseconds(saved_at.time_since_epoch()).count()},
          {"metrics", ToJson(summary.metrics)}};
}

KeptCheckpoint SummaryOf(const Json& json) {
  KeptCheckpoint summary{.model = json.at("model"),
                         .round = json.at("round"),
                         .saved_at = std::chrono::system_clock::time_point(
                             std::chrono::nanoseconds(json.at("saved_at_ns").get<int64_t>())),
                         .metrics = MetricsOf(json.at("metrics"))};
  summary.model.schedule = json.at("schedule").get<Schedule>();
  return summary;
}

absl::Status ValidateCheckpoint(const Checkpoint& checkpoint, const Path& path) {
  const auto require = [&](bool holds, std::string_view what) {
    return holds ? absl::OkStatus()
                 : absl::DataLossError(absl::StrCat(path.string(), " has ", what));
  };
  const Model::Saved& model = checkpoint.model;
  const uint64_t version = model.info.version.number;
  GW_RETURN_IF_ERROR(require(version > 0 && version <= INT64_MAX && !model.info.id.empty(),
                             "no version, or no id"));
  GW_RETURN_IF_ERROR(
      require(model.keep > 0 && model.keep <= kMaxKeptVersions, "an impossible keep_versions"));
  const auto is_gap = [](const RecordPtr& a, const RecordPtr& b) {
    return b->number <= a->number || b->number - a->number != 1;
  };
  GW_RETURN_IF_ERROR(
      require(std::ranges::adjacent_find(checkpoint.history, is_gap) == checkpoint.history.end(),
              "rounds out of order"));
  for (const RecordPtr& record : checkpoint.history) {
    const size_t norms = record->norms.size();
    GW_RETURN_IF_ERROR(
        require(record->weights.size() == norms && (norms == 0 || norms == record->workers.size()),
                "a round whose norms do not match its workers"));
  }
  for (const CountedRequests::Entry& counted : checkpoint.counted.entries) {
    GW_RETURN_IF_ERROR(
        require(!NameOf(counted.value.disposition.outcome).empty(), "an unknown outcome"));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
