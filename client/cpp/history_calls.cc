// Implements the Client methods that read the history of a model's rounds.
#include <algorithm>
#include <cmath>

#include "absl/time/clock.h"
#include "client/cpp/merge_shards.h"
#include "client/cpp/shards.h"
#include "client/cpp/transport/call.h"
#include "common/base/status_macros.h"
#include "common/wire/training_messages.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

using internal::Call;
using internal::Retries;

// When the first shard reports a new round, FollowHistory asks the others this often for theirs.
constexpr int kReadsOfNewRound = 20;
constexpr absl::Duration kBetweenReads = absl::Milliseconds(25);

// Returns one shard's records of `rounds`, or as many as it has. It does not wait for an outage.
std::vector<RoundRecord> ReadSameRounds(internal::Connection& connection, const std::string& model,
                                        std::span<const RoundRecord> rounds, bool follow) {
  v1::HistoryRequest request;
  request.set_model(model);
  request.set_after_round(rounds.front().number - 1);
  std::vector<RoundRecord> found;
  const auto lacks_some = [&] { return request.after_round() < rounds.back().number; };
  const auto collect = [&](const v1::HistoryResponse& response) {
    for (const v1::RoundRecord& round : response.rounds()) {
      request.set_after_round(round.number());
      found.push_back(wire::FromProto(round));
    }
    return lacks_some();
  };
  for (int read = 0; read < (follow ? kReadsOfNewRound : 1) && lacks_some(); ++read) {
    if (read > 0) absl::SleepFor(kBetweenReads);
    if (!Call(connection, "Reduce/History").ReadAll<v1::HistoryResponse>(request, collect).ok())
      break;
  }
  return found;
}

// A shard that has crashed gives its rounds other numbers, so the contents must match too.
bool IsSameRound(const RoundRecord& a, const RoundRecord& b) {
  const auto is_same = [](const auto& x, const auto& y) {
    return x == y || (std::isnan(x.second) && std::isnan(y.second));
  };
  return a.number == b.number && a.workers == b.workers &&
         std::ranges::equal(a.metrics, b.metrics, is_same);
}

// Completes the first shard's `rounds` with what the other shards know of each worker. A round that
// some shard does not have, or cannot report now, gets no norms.
void AddOtherShards(const internal::Shards& shards, std::string_view model, bool follow,
                    std::vector<RoundRecord>& rounds) {
  std::vector<std::vector<RoundRecord>> others;
  for (uint32_t shard = 1; shard < shards.size() && !rounds.empty(); ++shard)
    others.push_back(
        ReadSameRounds(shards[shard], shards.NameOnShard(shard, model), rounds, follow));
  for (RoundRecord& round : rounds) {
    std::vector<const RoundRecord*> parts = {&round};
    for (const std::vector<RoundRecord>& theirs : others) {
      const auto same = std::ranges::lower_bound(theirs, round.number, {}, &RoundRecord::number);
      if (same != theirs.end() && IsSameRound(*same, round)) parts.push_back(&*same);
    }
    internal::MergeNorms(parts, round);
    if (parts.size() < shards.size()) round.norms.clear();
    // The first shard's norm covers only its own part of the gradient.
    round.gradient_norm.reset();
  }
}

absl::Status ReadHistory(const internal::Shards& shards, std::string_view model,
                         uint64_t after_round, bool follow,
                         const std::function<bool(const RoundRecord&)>& on_round) {
  internal::Connection& connection = shards.first();
  v1::HistoryRequest request;
  request.set_model(shards.NameOnShard(0, model));
  request.set_after_round(after_round);
  request.set_follow(follow);
  Retries retries(connection);
  const auto on_message = [&](const v1::HistoryResponse& response) {
    retries.NoteProgress();
    std::vector<RoundRecord> rounds;
    for (const v1::RoundRecord& round : response.rounds()) rounds.push_back(wire::FromProto(round));
    if (shards.several()) AddOtherShards(shards, model, follow, rounds);
    return std::ranges::all_of(rounds, [&](const RoundRecord& round) {
      request.set_after_round(round.number);
      return on_round(round);
    });
  };
  return retries.Run([&] {
    return Call(connection, "Reduce/History").ReadAll<v1::HistoryResponse>(request, on_message);
  });
}

}  // namespace

absl::StatusOr<std::vector<RoundRecord>> Client::History(std::string_view model,
                                                         uint64_t after_round) const {
  std::vector<RoundRecord> rounds;
  GW_RETURN_IF_ERROR(
      ReadHistory(*shards_, model, after_round, /*follow=*/false, [&](const RoundRecord& round) {
        rounds.push_back(round);
        return true;
      }));
  return rounds;
}

absl::Status Client::FollowHistory(std::string_view model,
                                   const std::function<bool(const RoundRecord&)>& on_round,
                                   uint64_t after_round) const {
  return ReadHistory(*shards_, model, after_round, /*follow=*/true, on_round);
}

}  // namespace gradwire
