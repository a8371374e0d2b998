#include "server/reduce/round/round.h"

#include <algorithm>
#include <map>

#include "absl/hash/hash.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "server/reduce/tensor_list.h"

namespace gradwire::server {
namespace {

DataType FoldedType(DataType dtype) { return IsFloat(dtype) ? SumType(dtype) : dtype; }

// Returns the spec under which a checkpoint stores a running result.
TensorSpec FoldedSpec(size_t index, const Layout::Entry& entry, bool is_write) {
  const DataType dtype = entry.spec.dtype;
  return {absl::StrCat(index), is_write ? dtype : FoldedType(dtype), {entry.elements}};
}

bool StillWaits(const Caller& caller) { return caller.waits() && !caller.promise.abandoned(); }

UploadProgress::State StateOf(const Round::Seat& seat) {
  const std::shared_ptr<UploadProgress>& progress = seat.contribution.progress;
  return progress ? progress->status().state : UploadProgress::State::kWhole;
}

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

uint64_t FoldedBytes(const Layout::Entry& entry) {
  return entry.own_elements() * SizeOf(FoldedType(entry.spec.dtype));
}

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
    if (StateOf(seat) != UploadProgress::State::kLost) return false;
    for (Caller& caller : seat.callers) {
      caller.promise.Set(Error(Reason::kTakenOver, "a retry of this request has taken its seat"));
    }
    return true;
  });
  if (dropped > 0) IndexSeats();
  return dropped == 0 || !seats_.empty();
}

size_t Round::CountWhole() const {
  return std::ranges::count(seats_, UploadProgress::State::kWhole, StateOf);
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
                            expected_back_.contains(worker);
      if (expected && !seats_by_worker_.contains(worker)) awaited_.insert(worker);
    }
  }
  if (provisional() && CountWhole() == 0) unconfirmed_at_ = now;
  const auto is_away = [&](const std::string& worker) {
    return !members_->contains(worker) && !HasSeatOf(worker) && !roster.IsEvicted(worker);
  };
  const bool some_away = now < expected_until_ && std::ranges::any_of(expected_back_, is_away);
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

bool Round::CanFold() const {
  if (IsGuarded(policy_) || provisional()) return false;
  return std::ranges::any_of(seats_, [](const Seat& seat) {
    const UploadProgress::State state = StateOf(seat);
    return seat.contribution.sent.layout && state != UploadProgress::State::kUploading &&
           state != UploadProgress::State::kLost;
  });
}

Task<absl::Status> Round::Fold(Environment& environment,
                               std::function<Buffer(uint32_t)> memory_for) {
  co_await ResumeOn(environment.executor);
  // A folded contribution counts in every slice, so unfinished uploads are not folded.
  for (Seat& seat : seats_) {
    Contribution& contribution = seat.contribution;
    const UploadProgress::State state = StateOf(seat);
    if (state == UploadProgress::State::kNotFinite) {
      contribution.progress->MarkPartial();
      seat.disposition = contribution.progress->disposition();
      contribution.fault = seat.disposition.reason;
      contribution.DropTensors();
    }
    if (state == UploadProgress::State::kWhole || state == UploadProgress::State::kNotFinite)
      contribution.progress.reset();
  }
  GW_CO_RETURN_IF_ERROR(co_await Screen(environment));
  GW_CO_RETURN_IF_ERROR(FoldRows(memory_for));
  std::unique_ptr<Pass> pass;
  GW_CO_RETURN_IF_ERROR(CatchAsStatus([&] {
    Work work = Gather(/*whole_only=*/true);
    for (size_t i = 0; i < work.places.size(); ++i) {
      Reduction& reduction = work.reductions[i];
      Folded& folded = folded_[work.places[i]];
      if (!folded.values) folded.values = memory_for(work.places[i]);
      // A running mean, unlike a running sum, cannot overflow.
      folded.weight = reduction.divisor.value_or(1);
      reduction.dtype = FoldedType(reduction.dtype);
      reduction.output = folded.values.get();
      // An overflow must last until the round closes, so that the round is skipped.
      reduction.may_overflow = true;
    }
    pass = environment.aggregator.Combine(std::move(work.reductions));
  }));
  GW_CO_RETURN_IF_ERROR(co_await Sweep(environment.executor, pass->slice_count(),
                                       [&](size_t slice) { pass->Apply(slice, 1, nullptr); }));
  NoteSquares(*pass);
  for (Seat& seat : seats_) {
    if (seat.contribution.progress) continue;
    std::vector<SentRows> kept = std::move(seat.contribution.rows);
    seat.contribution.DropTensors();
    seat.contribution.rows = std::move(kept);
  }
  co_return absl::OkStatus();
}

absl::Status Round::FoldRows(absl::FunctionRef<Buffer(uint32_t)> memory_for) {
  absl::Status status = CatchAsStatus([&] {
    for (const auto& [place, terms] : GatherRows()) {
      Folded folded = folded_.contains(place) ? folded_[place] : Folded{memory_for(place)};
      if (!folded.values) continue;
      folded.weight = AddRows((*result_layout_)[place], terms, /*as_mean=*/!policy_.sum,
                              {folded.values.get(), folded.weight});
      folded_[place] = std::move(folded);
    }
  });
  for (Seat& seat : seats_) {
    std::erase_if(seat.contribution.rows,
                  [&](const SentRows& rows) { return folded_.contains(rows.place); });
  }
  return status;
}

void Round::FoldWrites(Environment& environment, const Bundle& current) {
  Work work = GatherWrites();
  for (Seat& seat : seats_) {
    for (const auto& [place, values] : seat.contribution.writes) {
      Folded& folded = folded_writes_[place];
      if (!folded.values)
        folded.values = environment.memory.pool().Allocate((*result_layout_)[place].plain_bytes());
      folded.weight += seat.contribution.who.weight;
    }
  }
  for (size_t i = 0; i < work.places.size(); ++i) {
    work.reductions[i].current = current.tensors[work.places[i]].get();
    work.reductions[i].output = folded_writes_[work.places[i]].values.get();
    environment.aggregator.MergeWrites(work.reductions[i]);
  }
  for (Seat& seat : seats_) seat.contribution.writes.clear();
}

SavedRound Round::Save() const {
  SavedRound saved;
  for (const Seat& seat : seats_) {
    const Contribution& sent = seat.contribution;
    saved.seats.push_back({sent.who, seat.disposition, seat.waits, sent.groups, sent.seniority,
                           sent.schedule, sent.peak, seat.claimed_weight, seat.squares});
  }
  const auto layout = std::make_shared<Layout>();
  Bundle tensors{layout};
  for (const bool is_write : {false, true}) {
    for (const auto& [place, folded] : is_write ? folded_writes_ : folded_) {
      saved.folded.push_back({place, is_write, folded.weight});
      layout->Add(FoldedSpec(layout->size(), (*result_layout_)[place], is_write)).IgnoreError();
      tensors.tensors.push_back(folded.values);
    }
  }
  saved.tensors = ListOf(std::move(tensors));
  return saved;
}

absl::Status Round::Restore(
    const SavedRound& saved, Time now,
    absl::FunctionRef<Buffer(const SavedRound::Folded&, uint64_t)> memory_for) {
  for (size_t i = 0; i < saved.folded.size(); ++i) {
    const auto& [place, is_write, weight] = saved.folded[i];
    const TensorSpec spec = saved.tensors.spec(i);
    if (place >= result_layout_->size() ||
        spec != FoldedSpec(i, (*result_layout_)[place], is_write))
      return absl::DataLossError("its open round does not match its weights");
    GW_RETURN_IF_ERROR(CatchAsStatus([&] {
      const Buffer values = memory_for(saved.folded[i], PlainBytes(spec));
      saved.tensors.read(i, 0, PlainBytes(spec), values.get());
      (is_write ? folded_writes_ : folded_)[place] = {values, weight};
    }));
  }
  for (const SavedRound::Seat& seat : saved.seats) {
    Seat& added = Add(
        {.who = seat.who,
         .groups = seat.groups,
         .seniority = seat.seniority,
         .schedule = seat.schedule,
         .fault = seat.disposition.outcome == Outcome::kNotFinite ? seat.disposition.reason : "",
         .peak = seat.peak},
        seat.waits, now);
    added.claimed_weight = seat.claimed_weight;
    added.squares = seat.squares;
    added.scale = 1;
  }
  return absl::OkStatus();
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

Round::Work Round::Gather(bool whole_only) const {
  std::vector<std::vector<Term>> terms(result_layout_->size());
  for (const auto& [place, folded] : folded_) {
    const Format format{FoldedType((*result_layout_)[place].spec.dtype)};
    terms[place].push_back({folded.values.get(), format, folded.weight});
  }
  for (uint32_t seat = 0; seat < seats_.size(); ++seat) {
    const Contribution& contribution = seats_[seat].contribution;
    if (whole_only && contribution.progress) continue;
    for (size_t i = 0; i < contribution.places.size(); ++i) {
      const Layout::Entry& entry = (*contribution.sent.layout)[i];
      if (entry.is_alias() || contribution.places[i] == Contribution::kNowhere) continue;
      std::vector<Term>& of_tensor = terms[contribution.places[i]];
      if (of_tensor.empty()) of_tensor.reserve(seats_.size() - seat);
      of_tensor.push_back(
          {contribution.sent.tensors[i].get(), entry.format(), contribution.who.weight, seat});
    }
  }
  // A gradient that a worker left out counts as zero, so gradients are divided by the total weight.
  // A fold's running mean is divided only by the weight of the terms that it holds.
  double total_weight = 0;
  for (const Seat& seat : seats_)
    total_weight += seat.contribution.counts() ? seat.contribution.who.weight : 0;
  const uint32_t voters = IsGuarded(policy_) ? CountVoters() : 0;
  Work work;
  work.reductions.reserve(terms.size());
  for (uint32_t place = 0; place < terms.size(); ++place) {
    if (terms[place].empty()) continue;
    const Layout::Entry& entry = (*result_layout_)[place];
    Reduction reduction{.terms = std::move(terms[place]),
                        .elements = entry.elements,
                        .dtype = entry.spec.dtype,
                        .is_buffer = entry.spec.is_buffer,
                        .from_everyone = !members_ || seats_.size() >= members_->size()};
    if (voters > 0 && !Guard(reduction, /*is_write=*/false, voters)) continue;
    if (!policy_.sum || entry.spec.is_buffer) {
      double weight = 0;
      for (const Term& term : reduction.terms) weight += term.weight;
      reduction.divisor = whole_only || entry.spec.is_buffer ? weight : total_weight;
    }
    work.places.push_back(place);
    work.reductions.push_back(std::move(reduction));
  }
  return work;
}

std::map<uint32_t, std::vector<RowTerm>> Round::GatherRows() const {
  std::map<uint32_t, std::vector<RowTerm>> terms;
  for (const Seat& seat : seats_) {
    for (const SentRows& rows : seat.contribution.rows)
      terms[rows.place].push_back({&rows, seat.gradient_weight()});
  }
  return terms;
}

Round::Work Round::GatherWrites() const {
  std::map<uint32_t, std::vector<Term>> terms;
  for (const auto& [place, folded] : folded_writes_)
    terms[place].push_back({.wire = folded.values.get(), .weight = folded.weight});
  for (uint32_t seat = 0; seat < seats_.size(); ++seat) {
    const Contribution& contribution = seats_[seat].contribution;
    for (const auto& [place, values] : contribution.writes)
      terms[place].push_back({values.get(), {}, contribution.who.weight, seat});
  }
  const uint32_t voters = IsGuarded(policy_) ? CountVoters() : 0;
  Work work;
  for (auto& [place, written] : terms) {
    const Layout::Entry& entry = (*result_layout_)[place];
    work.places.push_back(place);
    work.reductions.push_back(
        {.terms = std::move(written), .elements = entry.elements, .dtype = entry.spec.dtype});
    if (voters > 0) Guard(work.reductions.back(), /*is_write=*/true, voters);
  }
  return work;
}

double Round::Bound() const {
  double bound = 0;
  for (const Seat& seat : seats_) {
    const Contribution& contribution = seat.contribution;
    if (!contribution.counts()) continue;
    const double peak = contribution.peak * seat.scale.value_or(1);
    bound = policy_.sum ? bound + contribution.who.weight * peak : std::max(bound, peak);
  }
  // Double the bound to allow for rounding in the intermediate sums.
  return 2 * bound;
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
