#include "client/dashboard/detail.h"

#include <algorithm>
#include <future>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/limits.h"

namespace gradwire::dashboard {
namespace {

// How far the page has read.
struct Cursor {
  // The id and the epoch of the first part, whose round numbers the page uses. A group has neither.
  std::string id;
  std::string epoch;
  uint64_t round = 0;
  // The sequence number of the last event from each server.
  std::vector<uint64_t> events;
};

// What one part has that the page lacks.
struct News {
  // Adding this to a round number of the first part gives the same round's number on this part.
  int64_t offset = 0;
  std::vector<RoundRecord> rounds;
  Activity activity;
  absl::Status status;
};

uint64_t NumberIn(std::string_view text) {
  uint64_t number = 0;
  return absl::SimpleAtoi(text, &number) ? number : 0;
}

// Returns the cursor in `query`. If the subject was replaced or rolled back since, it starts over.
Cursor CursorFor(const Subject& subject, const Query& query) {
  const Part& first = subject.parts.front();
  Cursor cursor;
  if (first.model != nullptr) cursor = {first.model->model.id, first.model->model.version.epoch};
  const uint64_t round = NumberIn(ValueOf(query, "round"));
  if (ValueOf(query, "id") == cursor.id && ValueOf(query, "epoch") == cursor.epoch &&
      round <= first.closed_rounds) {
    cursor.round = round;
    const std::string events = ValueOf(query, "events");
    for (const std::string_view each : absl::StrSplit(events, ','))
      cursor.events.push_back(NumberIn(each));
  }
  cursor.events.resize(
      std::clamp(cursor.events.size(), subject.parts.back().server + 1, kMaxShards));
  return cursor;
}

// A shard that crashed has counted fewer rounds than the others, but it catches up with their
// version number. So the version numbers say how the shards' latest rounds line up.
int64_t OffsetOf(const Part& part, const Part& first) {
  if (part.model == nullptr) return 0;
  const auto lead = [](const Part& each) {
    return static_cast<int64_t>(each.closed_rounds - each.model->model.version.number);
  };
  return lead(part) - lead(first);
}

uint64_t Shifted(uint64_t round, int64_t offset) {
  return std::max<int64_t>(static_cast<int64_t>(round) + offset, 0);
}

News FetchNews(const Part& part, int64_t offset, const Cursor& cursor) {
  News news{offset};
  const uint64_t after_event = cursor.events[part.server];
  absl::StatusOr<Activity> activity =
      part.model != nullptr ? part.client->ModelActivity(part.name, after_event)
                            : part.client->GroupActivity(part.name, after_event, cursor.round);
  news.status = activity.status();
  if (activity.ok()) news.activity = *std::move(activity);
  news.rounds = std::move(news.activity.rounds);
  if (part.model == nullptr) return news;
  absl::StatusOr<std::vector<RoundRecord>> rounds =
      part.client->History(part.name, std::min(cursor.round, Shifted(cursor.round, offset)));
  news.status.Update(rounds.status());
  if (rounds.ok()) news.rounds = *std::move(rounds);
  return news;
}

// Returns the record that another shard has of `round`, or null. The same round has the same
// workers and metrics on every shard.
const RoundRecord* FindOnShard(const RoundRecord& round, const News& shard) {
  const auto same_metric = [](const auto& a, const auto& b) {
    return a == b || (a.first == b.first && std::isnan(a.second) && std::isnan(b.second));
  };
  for (const uint64_t number : {Shifted(round.number, shard.offset), round.number}) {
    const auto found = std::ranges::lower_bound(shard.rounds, number, {}, &RoundRecord::number);
    if (found != shard.rounds.end() && found->number == number && found->workers == round.workers &&
        std::ranges::equal(found->metrics, round.metrics, same_metric)) {
      return &*found;
    }
  }
  return nullptr;
}

// Each shard knows the norm of its own part. Returns nullopt unless all of them have one.
std::optional<double> WholeNorm(const RoundRecord& round, std::span<const News> others) {
  std::optional<double> norm = round.gradient_norm;
  for (const News& shard : others) {
    const RoundRecord* same = FindOnShard(round, shard);
    if (!norm || same == nullptr || !same->gradient_norm) return std::nullopt;
    norm = std::hypot(*norm, *same->gradient_norm);
  }
  return norm;
}

// Adds a row for each outlier of the round, with its norm and weight, and the other workers' median
// of each. The norms are those of the shards that have closed the round.
void DescribeOutliers(const RoundRecord& round, std::span<const News> others, Json::array_t& rows) {
  std::set<std::string> outliers(round.outliers.begin(), round.outliers.end());
  std::vector<double> norms = round.norms;
  for (const News& shard : others) {
    const RoundRecord* same = FindOnShard(round, shard);
    if (same == nullptr || same->norms.size() != norms.size()) continue;
    outliers.insert(same->outliers.begin(), same->outliers.end());
    for (size_t i = 0; i < norms.size(); ++i) norms[i] = std::hypot(norms[i], same->norms[i]);
  }
  const size_t count = round.workers.size();
  if (outliers.empty() || norms.size() != count || round.weights.size() != count) return;
  const auto usual = [&](const std::vector<double>& values) {
    std::vector<double> sound;
    for (size_t i = 0; i < count; ++i) {
      if (round.weights[i] > 0 && !outliers.contains(round.workers[i])) sound.push_back(values[i]);
    }
    std::ranges::sort(sound);
    return sound.empty() ? Json() : ToJson(sound[sound.size() / 2]);
  };
  const Json usual_norm = usual(norms);
  const Json usual_weight = usual(round.weights);
  for (size_t i = 0; i < count; ++i) {
    if (!outliers.contains(round.workers[i])) continue;
    rows.push_back(Json::array({round.workers[i], round.number, ToJson(norms[i]), round.weights[i],
                                usual_norm, usual_weight}));
  }
}

// Returns the first part's new rounds as columns, and moves `cursor` past them.
Json DescribeRounds(const Subject& subject, std::span<const News> news, Cursor& cursor) {
  // Later rounds wait for the next poll, so that the cursor is never ahead of a status. So does the
  // newest one, if another shard is about to close it.
  const uint64_t newest = subject.parts.front().closed_rounds;
  uint64_t last = newest;
  for (size_t i = 1; i < news.size(); ++i) {
    if (subject.parts[i].closed_rounds + 1 == Shifted(newest, news[i].offset)) last = newest - 1;
  }
  const bool has_every_part = subject.parts.size() == subject.ShardCount();
  Json::array_t numbers;
  Json::array_t times;
  Json::array_t norms;
  Json::array_t skipped;
  Json::array_t outliers;
  std::map<std::string, std::pair<Json::array_t, Json::array_t>> metrics;
  for (const RoundRecord& round : news.front().rounds) {
    if (round.number > last) break;
    cursor.round = round.number;
    numbers.emplace_back(round.number);
    times.push_back(ToJson(round.closed_at));
    norms.push_back(has_every_part ? ToJson(WholeNorm(round, news.subspan(1))) : Json());
    if (subject.is_model() && !round.gradient_norm) skipped.emplace_back(round.number);
    DescribeOutliers(round, news.subspan(1), outliers);
    for (const auto& [name, value] : round.metrics) {
      auto& [rounds, values] = metrics[name];
      rounds.emplace_back(round.number);
      values.push_back(ToJson(value));
    }
  }
  Json::array_t columns;
  for (auto& [name, column] : metrics) {
    columns.push_back({{"name", name},
                       {"rounds", std::move(column.first)},
                       {"values", std::move(column.second)}});
  }
  return {{"numbers", std::move(numbers)},   {"times", std::move(times)},
          {"norms", std::move(norms)},       {"skipped", std::move(skipped)},
          {"outliers", std::move(outliers)}, {"metrics", std::move(columns)}};
}

// Returns the new events as rows, and moves `cursor` past them. Joins and leaves come from the
// first part. Where several shards report the same contribution, the row has the greatest lateness.
Json DescribeEvents(const Subject& subject, std::span<const News> news, Cursor& cursor) {
  std::vector<WorkerEvent> events;
  const auto what = [](const WorkerEvent& event) {
    return event.outcome ? NameOf(*event.outcome) : NameOf(event.kind);
  };
  std::map<std::tuple<std::string_view, uint64_t, std::string_view>, size_t> places;
  for (size_t i = 0; i < news.size(); ++i) {
    for (const WorkerEvent& event : news[i].activity.events) {
      cursor.events[subject.parts[i].server] = event.sequence;
      if (i > 0 && event.round == 0) continue;
      const uint64_t round = Shifted(event.round, -news[i].offset);
      const auto [place, is_new] =
          places.try_emplace({event.worker, round, what(event)}, events.size());
      if (is_new || i == 0) {
        events.emplace_back(event).round = round;
      } else {
        std::optional<Seconds>& lateness = events[place->second].lateness;
        lateness = std::max(lateness, event.lateness);
      }
    }
  }
  Json rows = Json::array();
  for (const WorkerEvent& event : events) {
    rows.push_back(Json::array({event.worker, what(event), event.round, ToJson(event.time),
                                ToJson(event.lateness), ToJson(event.staleness)}));
  }
  return rows;
}

Json DescribeOpenRound(const OpenRound* round) {
  if (round == nullptr) return nullptr;
  return {{"tag", round->tag},   {"age", ToJson(round->age)}, {"timeout", ToJson(round->timeout)},
          {"size", round->size}, {"arrived", round->arrived}, {"awaited", round->awaited}};
}

// A crash can strike any shard, so this gives the checkpoint that is furthest behind.
Json DescribeModel(const Subject& subject) {
  const ModelStatus* least_saved = subject.parts.front().model;
  uint64_t oldest = UINT64_MAX;
  uint64_t newest = 0;
  uint64_t bytes = 0;
  std::set<uint64_t> held;
  for (const Part& part : subject.parts) {
    if (part.model->saved_version < least_saved->saved_version) least_saved = part.model;
    oldest = std::min(oldest, part.model->model.version.number);
    newest = std::max(newest, part.model->model.version.number);
    bytes += part.model->model.size_bytes;
    held.insert(part.model->held_versions.begin(), part.model->held_versions.end());
  }
  const ModelStatus& first = *subject.parts.front().model;
  return {{"version", newest},
          {"oldestShardVersion", oldest},
          {"steps", first.model.steps},
          {"bytes", bytes},
          {"configured", first.configured},
          {"heldVersions", held},
          {"subscribers", first.subscribers},
          {"savedVersion", least_saved->saved_version},
          {"savedAge", ToJson(least_saved->saved_age)}};
}

}  // namespace

Json Detail(const Subject& subject, const Query& query) {
  Cursor cursor = CursorFor(subject, query);
  const uint64_t after_round = cursor.round;
  std::vector<std::future<News>> calls;
  calls.reserve(subject.parts.size());
  for (const Part& part : subject.parts) {
    calls.push_back(std::async(std::launch::async, FetchNews, std::cref(part),
                               OffsetOf(part, subject.parts.front()), std::cref(cursor)));
  }
  std::vector<News> news;
  absl::Status status;
  for (std::future<News>& call : calls) status.Update(news.emplace_back(call.get()).status);

  // The next poll explains a server that has just gone, or a model that has just been deleted.
  if (absl::IsUnavailable(status) || absl::IsNotFound(status)) status = absl::OkStatus();
  const Activity& activity = news.front().activity;
  Json readers = Json::array();
  for (const ModelReader& reader : activity.readers)
    readers.push_back(Json::array({reader.worker, reader.version, ToJson(reader.pulled_at)}));
  const bool has_time = activity.time.time_since_epoch().count() > 0;
  Json json = {{"time", ToJson(has_time ? activity.time : std::chrono::system_clock::now())},
               {"problem", status.message()},
               {"shards", subject.ShardCount()},
               {"shardsHere", subject.parts.size()},
               {"model", subject.is_model() ? DescribeModel(subject) : Json()},
               {"members", subject.Members()},
               {"openRound", DescribeOpenRound(subject.OldestOpenRound())},
               {"readers", std::move(readers)},
               {"closedRounds", subject.parts.front().closed_rounds},
               {"afterRound", after_round}};
  json["rounds"] = DescribeRounds(subject, news, cursor);
  json["events"] = DescribeEvents(subject, news, cursor);
  json["next"] = {{"id", cursor.id},
                  {"epoch", cursor.epoch},
                  {"round", cursor.round},
                  {"events", absl::StrJoin(cursor.events, ",")}};
  return json;
}

}  // namespace gradwire::dashboard
