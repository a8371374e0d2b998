#include "server/reduce/round/round.h"

#include <algorithm>
#include <map>

#include "absl/hash/hash.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

bool StillWaits(const Caller& caller) { return caller.waits() && !caller.promise.abandoned(); }

Metrics MeanMetrics(const std::vector<Round::Seat>& seats) {
  Metrics sums;
  Metrics weights;
  for (const Round::Seat& seat : seats) {
    if (!seat.contribution.counts()) continue;
    const Contributor& who = seat.contribution.who;
    for (const auto& [name, value] : who.metrics) {
      if (sums.size() == kMaxMetrics && !sums.contains(name)) continue;
      sums[name] += who.weight * value;
      weights[name] += who.weight;
    }
  }
  for (auto& [name, sum] : sums) sum /= weights[name];
  return sums;
}

}  // namespace

Round::Round(RoundPolicy policy, std::shared_ptr<const Layout> result_layout,
             std::shared_ptr<const Members> members, Time now, std::string_view owner)
    : policy_(policy),
      norm_bound_(NormBoundOn(owner, policy.max_norm)),
      result_layout_(std::move(result_layout)),
      first_members_(std::move(members)),
      opened_at_(now) {}

Round::Seat* Round::FindRequest(const Contributor& who) {
  const auto found = seats_by_worker_.find(who.worker);
  if (who.id.empty() || found == seats_by_worker_.end()) return nullptr;
  for (const size_t seat : found->second) {
    if (seats_[seat].contribution.who.id == who.id) return &seats_[seat];
  }
  return nullptr;
}

Round::Seat* Round::FindWaiting(const std::string& worker) {
  const auto found = seats_by_worker_.find(worker);
  if (found == seats_by_worker_.end()) return nullptr;
  for (const size_t seat : found->second) {
    if (seats_[seat].waits) return &seats_[seat];
  }
  return nullptr;
}

void Round::Rejoin(Seat& seat, Caller caller, Outcome outcome) {
  const std::string worker = Quoted(seat.contribution.who.worker);
  if (std::ranges::any_of(seat.callers, StillWaits)) {
    caller.promise.Set(Error(Reason::kSeatTaken, "a worker named ", worker,
                             " is waiting in this round already: give each worker its own name"));
    return;
  }
  caller.disposition = {outcome,
                        absl::StrCat("the round holds an earlier contribution from ", worker)};
  seat.callers.clear();
  seat.callers.push_back(std::move(caller));
}

void Round::AttachCaller(Seat& seat, Caller caller) {
  std::erase_if(seat.callers, [](const Caller& earlier) { return earlier.promise.abandoned(); });
  caller.disposition = seat.disposition;
  caller.progress = seat.contribution.progress;
  seat.callers.push_back(std::move(caller));
}

Round::Seat& Round::Add(Contribution contribution, bool waits, Time now) {
  // If a waiting caller arrives at an overdue round that all other callers have left, restart the
  // timeout, so that the others have time to come back too.
  if (waits && seats_.size() + 1 < FewestSeats(policy_) && Overdue(now) && !Watched()) {
    opened_at_ = now;
  }
  awaited_.erase(contribution.who.worker);
  seats_by_worker_[contribution.who.worker].push_back(seats_.size());
  Disposition disposition;
  if (!contribution.fault.empty()) disposition = {Outcome::kNotFinite, contribution.fault};
  if (!contribution.counts()) contribution.DropTensors();
  uint64_t tensors_hash = 0;
  for (const uint32_t place : contribution.places) {
    if (place != Contribution::kNowhere)
      tensors_hash += absl::HashOf(place, (*result_layout_)[place].elements);
  }
  contribution.SeparateRows();
  if (contribution.progress) {
    overlapped_ = true;
    if (seats_.empty() || (Overdue(now) && !Watched())) opened_at_ = contribution.progress->began();
  }
  Seat& seat = seats_.emplace_back(std::move(contribution), std::move(disposition), waits);
  seat.lateness = Age(now);
  double& weight = seat.contribution.who.weight;
  seat.claimed_weight = weight;
  seat.tensors_hash = tensors_hash;
  if (policy_.max_weight > 0) weight = std::min(weight, policy_.max_weight);
  return seat;
}

bool Round::DropLost(const Contributor* retrying) {
  if (!overlapped_) return true;
  const Seat* earlier = retrying != nullptr ? FindRequest(*retrying) : nullptr;
  if (earlier != nullptr && earlier->contribution.progress)
    earlier->contribution.progress->Lose("");
  const size_t dropped = std::erase_if(seats_, [](Seat& seat) {
    if (!seat.contribution.lost()) return false;
    for (Caller& caller : seat.callers) {
      caller.promise.Set(Error(Reason::kTakenOver, "a retry of this request has taken its seat"));
    }
    return true;
  });
  if (dropped > 0) IndexSeats();
  return dropped == 0 || !seats_.empty();
}

size_t Round::CountWhole() const {
  return std::ranges::count(seats_, UploadProgress::State::kWhole,
                            [](const Seat& seat) { return seat.contribution.upload_state(); });
}

Metrics Round::TakeConfirmedMetrics() {
  for (Seat& seat : seats_) seat.contribution.who.metrics = seat.contribution.progress->metrics();
  return MeanMetrics(seats_);
}

bool Round::DropSeatsOf(const std::string& worker, const absl::Status& status) {
  std::erase_if(seats_, [&](Seat& seat) {
    const Contribution& contribution = seat.contribution;
    if (contribution.who.worker != worker) return false;
    for (Caller& caller : seat.callers) caller.promise.Set(status);
    if (contribution.progress) contribution.progress->Lose("");
    return contribution.sent.layout || !contribution.counts();
  });
  IndexSeats();
  return !seats_.empty();
}

void Round::IndexSeats() {
  seats_by_worker_.clear();
  for (size_t i = 0; i < seats_.size(); ++i)
    seats_by_worker_[seats_[i].contribution.who.worker].push_back(i);
  members_ = nullptr;
}

void Round::ExpectBack(const std::vector<std::string>& workers, Time deadline) {
  expected_back_ = {workers.begin(), workers.end()};
  expected_until_ = deadline;
}

bool Round::HasAccepted() const { return !std::ranges::all_of(seats_, &Seat::waits); }

bool Round::FailWaiting(const absl::Status& status) {
  // A contribution that has been folded cannot be removed from the running result.
  const auto is_folded = [](const Seat& seat) {
    return seat.waits && seat.contribution.counts() && !seat.contribution.sent.layout;
  };
  if (!HasAccepted() || std::ranges::any_of(seats_, is_folded)) return false;
  ForEachCaller([&](Caller& caller) { caller.promise.Set(status); });
  std::erase_if(seats_, [](const Seat& seat) { return seat.waits; });
  IndexSeats();
  return true;
}

Verdict Round::Review(const Roster& roster, Time now) {
  if (const std::shared_ptr<const Members> members = roster.members(); members != members_) {
    members_ = members;
    awaited_.clear();
    for (const auto& [worker, join] : *members_) {
      // An elastic round (size 0) does not wait for a member that joined after it opened.
      const bool expected = policy_.size > 0 || JoinOf(*first_members_, worker) == join ||
                            expects_anyone_ || expected_back_.contains(worker);
      if (expected && !seats_by_worker_.contains(worker)) awaited_.insert(worker);
    }
  }
  if (provisional() && CountWhole() == 0) unconfirmed_at_ = now;
  const auto is_away = [&](const std::string& worker) {
    return !members_->contains(worker) && !HasSeatOf(worker) && !roster.IsEvicted(worker);
  };
  const bool some_away =
      now < expected_until_ && (expects_anyone_ || std::ranges::any_of(expected_back_, is_away));
  return Decide(policy_, {.filled = seats_.size(),
                          .awaited = awaited_.size() + (some_away ? 1 : 0),
                          .has_members = !members_->empty(),
                          .watched = Watched(),
                          .age = TimeUsed(now),
                          .vacant = roster.vacant_seats()});
}

absl::Status Round::Expiry(std::string_view owner) const {
  return Error(
      Reason::kRoundTimedOut, "the round of ", owner, " had ", seats_.size(), " of the ",
      FewestSeats(policy_), " contributions it needs after ", policy_.timeout.count(),
      " s, and nothing was applied. Came: ", FormatNames(Arrived()), ". ",
      awaited_.empty() ? "The others have not joined, so they cannot be named"
                       : absl::StrCat("Missing: ", FormatNames(Awaited())),
      ". Start more workers, raise the timeout, or lower min_size (min_workers in Python)");
}

OpenRound Round::Describe(Time now) const {
  return {.age = Age(now),
          .size = policy_.size,
          .arrived = Arrived(),
          .awaited = Awaited(),
          .timeout = policy_.timeout};
}

std::function<OpenRound(Time)> Round::Describer() const {
  std::map<std::string, std::shared_ptr<UploadProgress>> uploads;
  for (const Seat& seat : seats_)
    uploads.emplace(seat.contribution.who.worker, seat.contribution.progress);
  return [uploads, opened_at = opened_at_, policy = policy_](Time now) {
    OpenRound round{.age = now - opened_at, .size = policy.size, .timeout = policy.timeout};
    for (const auto& [worker, progress] : uploads) {
      const bool coming = progress && progress->status().state == UploadProgress::State::kUploading;
      (coming ? round.awaited : round.arrived).push_back(worker);
    }
    return round;
  };
}

std::shared_ptr<RoundRecord> Round::Close(uint64_t number, Moment now) {
  std::ranges::stable_sort(seats_, {}, [](const Seat& seat) -> const std::string& {
    return seat.contribution.who.worker;
  });
  seats_by_worker_.clear();
  for (Seat& seat : seats_) seat.tie.reset();
  auto record = std::make_shared<RoundRecord>(
      RoundRecord{.number = number,
                  .closed_at = now.wall,
                  .duration = now.steady - opened_at_,
                  .workers = Arrived(),
                  .metrics = IsGuarded(policy_) ? MedianMetrics() : MeanMetrics(seats_),
                  .summed_on_arrival = !folded_.empty()});
  for (const Seat& seat : seats_) {
    if (seat.contribution.counts()) record->total_weight += seat.contribution.who.weight;
  }
  return record;
}

void Round::DropTensors() {
  for (Seat& seat : seats_) seat.contribution.DropTensors();
  folded_.clear();
  folded_writes_.clear();
}

void Round::RecordOutcomes(uint64_t number, const std::string& skipped, CountedRequests& counted) {
  const auto settle = [&](Disposition& disposition) {
    if (!skipped.empty() && disposition.outcome == Outcome::kApplied)
      disposition = {Outcome::kSkipped, skipped};
  };
  for (Seat& seat : seats_) {
    settle(seat.disposition);
    for (Caller& caller : seat.callers) settle(caller.disposition);
    counted.Add(seat.contribution.who, {seat.disposition, number});
  }
}

std::vector<WorkerEvent> Round::Events(uint64_t number, Time now, bool expired) const {
  std::vector<WorkerEvent> events;
  events.reserve(seats_.size());
  for (const Seat& seat : seats_) {
    // A contribution whose caller did not wait outlasts the timeout.
    if (expired && !seat.waits) continue;
    events.push_back({.worker = seat.contribution.who.worker,
                      .kind = expired ? WorkerEventKind::kTimedOut : WorkerEventKind::kContributed,
                      .round = number,
                      .staleness = seat.contribution.staleness});
    if (!expired) events.back().outcome = seat.disposition.outcome;
    if (seat.waits && policy_.size != 1) events.back().lateness = seat.lateness;
  }
  // A full round has missed nobody, even if it has fewer seats than there are members.
  if (policy_.size > 0 && seats_.size() >= policy_.size) return events;
  for (std::string& worker : Awaited()) {
    events.push_back({.worker = std::move(worker),
                      .kind = WorkerEventKind::kMissed,
                      .round = number,
                      .lateness = Age(now)});
  }
  return events;
}

void Round::ForEachCaller(absl::FunctionRef<void(Caller&)> visit) {
  for (Seat& seat : seats_) std::ranges::for_each(seat.callers, visit);
}

void Round::Fail(const absl::Status& status) {
  DropTensors();
  ForEachCaller([&](Caller& caller) { caller.promise.Set(status); });
}

bool Round::Watched() const {
  return std::ranges::any_of(
      seats_, [](const Seat& seat) { return std::ranges::any_of(seat.callers, StillWaits); });
}

std::vector<std::string> Round::Arrived() const {
  std::vector<std::string> names;
  names.reserve(seats_.size());
  for (const Seat& seat : seats_) names.push_back(seat.contribution.who.worker);
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> Round::Awaited() const {
  std::vector<std::string> names(awaited_.begin(), awaited_.end());
  std::ranges::sort(names);
  return names;
}

}  // namespace gradwire::server
