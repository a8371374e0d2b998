// The Round methods that turn its contributions into reductions, and that fold them.
#include <algorithm>
#include <map>

#include "common/base/status_macros.h"
#include "server/reduce/round/round.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {

uint64_t FoldedBytes(const Layout::Entry& entry) {
  return entry.own_elements() * SizeOf(FoldedType(entry.spec.dtype));
}

bool Round::CanFold() const {
  if (IsGuarded(policy_) || provisional()) return false;
  return std::ranges::any_of(seats_, [](const Seat& seat) {
    const UploadProgress::State state = seat.contribution.upload_state();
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
    const UploadProgress::State state = contribution.upload_state();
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
    if (!seat.contribution.progress) seat.contribution.DropAllButRows();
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

}  // namespace gradwire::server
