// The Round methods that measure each contribution, and that limit what it can do as guards.h says.
#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "server/reduce/round/round.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

// Returns the sum of the squares of each of `seats` seats' terms, and writes no output.
Task<absl::StatusOr<std::vector<double>>> MeasureTerms(Environment& environment,
                                                       std::vector<Reduction> reductions,
                                                       size_t seats) {
  // The sums are thrown away, and a plain one costs least.
  for (Reduction& reduction : reductions) reduction.vote.reset();
  std::unique_ptr<Pass> pass;
  GW_CO_RETURN_IF_ERROR(
      CatchAsStatus([&] { pass = environment.aggregator.Combine(std::move(reductions)); }));
  GW_CO_RETURN_IF_ERROR(co_await Sweep(environment.executor, pass->slice_count(),
                                       [&](size_t slice) { pass->Measure(slice); }));
  std::vector<double> squares = pass->SquaresBySeat();
  squares.resize(seats);
  co_return squares;
}

bool HoldsGradients(const Reduction& reduction) {
  return IsFloatOrComplex(reduction.dtype) && !reduction.is_buffer;
}

// A NaN sorts last, so that it is the result only if half of the values are NaN.
double MedianMetric(std::vector<double>& values) {
  std::ranges::sort(values,
                    [](double a, double b) { return std::isnan(b) ? !std::isnan(a) : a < b; });
  const double low = values[(values.size() - 1) / 2];
  const double high = values[values.size() / 2];
  return low == high ? low : low / 2 + high / 2;
}

}  // namespace

void Round::TieSeats(Account& account) {
  for (Seat& seat : seats_) {
    const std::shared_ptr<const Layout>& sent = seat.contribution.sent.layout;
    if (sent && !seat.tie) seat.tie = account.Tie(Contribution::BytesToStage(*sent));
  }
}

Task<absl::Status> Round::Screen(Environment& environment) {
  std::vector<double> dense(seats_.size());
  if (policy_.max_norm > 0) {
    GW_CO_ASSIGN_OR_RETURN(dense,
                           co_await MeasureTerms(environment, Gather().reductions, seats_.size()));
  }
  for (size_t i = 0; i < seats_.size(); ++i) {
    Seat& seat = seats_[i];
    if (seat.scale) continue;
    seat.squares += dense[i];
    for (const SentRows& rows : seat.contribution.rows)
      seat.squares += SquaresOf((*result_layout_)[rows.place], rows);
    const double norm = std::sqrt(seat.squares);
    seat.scale = 1;
    // A client that lies about its largest magnitude can get values in that no factor would mend.
    if (policy_.max_norm > 0 && !(norm <= norm_bound_))
      seat.scale = norm <= std::numeric_limits<float>::max() ? norm_bound_ / norm : 0;
    if (seat.gradient_weight() == 0) seat.contribution.rows.clear();
  }
  co_return absl::OkStatus();
}

void Round::NoteSquares(const Pass& pass) {
  // With a bound, Screen has counted them all.
  if (policy_.max_norm > 0) return;
  const std::vector<double> squares = pass.SquaresBySeat();
  for (size_t i = 0; i < squares.size(); ++i) seats_[i].squares += squares[i];
}

uint32_t Round::CountVoters() const {
  absl::flat_hash_set<std::string_view> voters;
  bool has_fault = false;
  for (const Seat& seat : seats_) {
    if (seat.contribution.counts()) voters.insert(seat.contribution.who.worker);
    has_fault |= !seat.contribution.fault.empty();
  }
  // One worker could halt a run of three by sending NaNs, so it then votes for no change.
  if (IsRobust(policy_) && has_fault && voters.size() + 1 == kFewestToOutvote)
    return kFewestToOutvote;
  return voters.size();
}

std::string Round::ReasonToSkip() const {
  if (std::ranges::none_of(seats_, [](const Seat& seat) { return seat.contribution.counts(); }))
    return "the round's total weight is 0";
  // Workers that only fill their seats, as after a rollback, must not leave a bad one to decide.
  if (!IsRobust(policy_) || seats_.size() < kFewestToOutvote) return "";
  const uint32_t voters = CountVoters();
  if (voters >= kFewestToOutvote) return "";
  return absl::StrCat("only ", voters, " of the round's ", seats_.size(),
                      " workers have a vote, and a ", NameOf(policy_.combine),
                      " needs three to outvote one");
}

bool Round::Guard(Reduction& reduction, bool is_write, uint32_t voters) const {
  std::vector<Term>& terms = reduction.terms;
  if (!is_write && HoldsGradients(reduction)) {
    if (IsRobust(policy_)) {
      reduction.vote = {voters - static_cast<uint32_t>(terms.size()),
                        TrimOf(policy_.combine, voters)};
    }
    for (Term& term : terms) {
      if (!term.seat) continue;
      const Seat& seat = seats_[*term.seat];
      term.weight = IsRobust(policy_) ? seat.scale.value_or(1) : seat.gradient_weight();
    }
    const size_t dropped = std::erase_if(terms, [](const Term& term) { return term.weight == 0; });
    if (reduction.vote) reduction.vote->absent += dropped;
    // An opponent keeps its terms, so that the pass still finds its norm.
    for (Term& term : terms)
      term.weight = term.seat && seats_[*term.seat].opposes ? 0 : term.weight;
    return !terms.empty();
  }
  const bool is_integer = !is_write && !reduction.is_buffer;
  if (is_integer && policy_.sum && reduction.dtype != DataType::kBool) return true;

  // A worker that does not wait may have several seats, and votes with the latest.
  absl::flat_hash_set<std::string_view> voted;
  std::vector<Term> ballots;
  const bool repeats = voters < seats_.size();
  for (const Term& term : std::views::reverse(terms)) {
    if (term.seat && (!repeats || voted.insert(seats_[*term.seat].contribution.who.worker).second))
      ballots.push_back(term);
  }
  // The seats that were saved at a stop of the server have voted among themselves, and each now
  // votes for their result.
  for (size_t i = 0; i < seats_.size() && !terms.front().seat; ++i) {
    const Contribution& saved = seats_[i].contribution;
    if (saved.counts() && !saved.sent.layout && voted.insert(saved.who.worker).second)
      ballots.push_back(terms.front());
  }
  if (ballots.empty()) ballots.push_back(terms.front());
  terms = std::move(ballots);
  const uint32_t absent = voters - std::min<uint32_t>(voters, terms.size());
  reduction.vote = {reduction.is_buffer ? 0 : absent};
  return true;
}

Task<absl::Status> Round::DropMinorities(Environment& environment, Work& work, bool for_step) {
  if (!IsGuarded(policy_)) co_return absl::OkStatus();
  const uint32_t voters = CountVoters();
  Work kept;
  std::vector<Reduction> dropped;
  for (size_t i = 0; i < work.places.size(); ++i) {
    Reduction& reduction = work.reductions[i];
    const size_t senders = reduction.terms.size();
    // Only its senders vote on a buffer, so they must be enough to outvote one of them.
    const bool too_few =
        2 * senders < voters ||
        (reduction.is_buffer && voters >= kFewestToOutvote && senders < kFewestToOutvote);
    if (too_few && reduction.vote && (for_step || reduction.is_buffer)) {
      dropped.push_back(std::move(reduction));
    } else {
      kept.places.push_back(work.places[i]);
      kept.reductions.push_back(std::move(reduction));
    }
  }
  work = std::move(kept);
  if (dropped.empty() || policy_.max_norm > 0) co_return absl::OkStatus();
  // A norm is that of everything that the worker sent.
  GW_CO_ASSIGN_OR_RETURN(const std::vector<double> squares,
                         co_await MeasureTerms(environment, std::move(dropped), seats_.size()));
  for (size_t i = 0; i < seats_.size(); ++i) seats_[i].squares += squares[i];
  co_return absl::OkStatus();
}

Metrics Round::MedianMetrics() const {
  // Each worker has one value of a metric: its latest.
  std::map<std::string_view, std::map<std::string_view, double>> reported;
  for (const Seat& seat : seats_) {
    if (!seat.contribution.counts()) continue;
    const Contributor& who = seat.contribution.who;
    for (const auto& [name, value] : who.metrics) reported[name][who.worker] = value;
  }
  // If there are too many names, those that most workers sent are kept.
  std::vector<std::string_view> names;
  names.reserve(reported.size());
  for (const auto& [name, values] : reported) names.push_back(name);
  std::ranges::stable_sort(names, std::greater(),
                           [&](std::string_view name) { return reported[name].size(); });
  Metrics medians;
  for (const std::string_view name : names | std::views::take(kMaxMetrics)) {
    const auto sent = std::views::values(reported[name]);
    std::vector<double> values(sent.begin(), sent.end());
    medians[std::string(name)] = MedianMetric(values);
  }
  return medians;
}

}  // namespace gradwire::server
