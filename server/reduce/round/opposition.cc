#include "server/reduce/round/opposition.h"

#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "common/codec/codec.h"
#include "common/codec/sum.h"

namespace gradwire::server {
namespace {

constexpr uint64_t kRoundsPerVerdict = 16;
constexpr uint64_t kBlocksPerRound = 16;
// With this many elements, chance moves an agreement by about 0.01.
constexpr uint64_t kFewestElementsToJudge = 10'000;
// An agreement runs from -1 to 1. Honest workers with unlike data reach about -0.05 late in a run.
constexpr double kOpposingAgreement = -0.1;

using Signs = std::array<int8_t, kBlockElements>;

// A NaN has the sign 0, and so do the places from `count` on.
Signs SignsOf(const Term& term, uint64_t first, uint64_t count) {
  std::array<float, kBlockElements> values{};
  const Addend addend{term.wire + term.format.Bytes(first), term.format};
  if (term.format.encoding == Encoding::kNone) {
    ToFloats(term.format.dtype, addend.wire, count, values.data());
  } else {
    WeightedSum({&addend, 1}, 1, count, values.data());
  }
  Signs signs;
  for (size_t i = 0; i < signs.size(); ++i)
    signs[i] = static_cast<int8_t>((values[i] > 0 ? 1 : 0) - (values[i] < 0 ? 1 : 0));
  return signs;
}

void TallyBlock(const Reduction& reduction, uint64_t first,
                std::span<OppositionFinder::Tally* const> by_seat) {
  const uint64_t count = std::min(kBlockElements, reduction.elements - first);
  std::vector<std::pair<uint32_t, Signs>> seats;
  std::array<int32_t, kBlockElements> sums{};
  std::array<int32_t, kBlockElements> senders{};
  for (const Term& term : reduction.terms) {
    if (!term.seat) continue;
    const Signs& signs = seats.emplace_back(*term.seat, SignsOf(term, first, count)).second;
    for (size_t i = 0; i < signs.size(); ++i) {
      sums[i] += signs[i];
      senders[i] += signs[i] * signs[i];
    }
  }
  for (const auto& [seat, signs] : seats) {
    OppositionFinder::Tally& tally = *by_seat[seat];
    for (size_t i = 0; i < count; ++i) {
      if (signs[i] == 0 || senders[i] == 1) continue;
      ++tally.elements;
      tally.pairs += senders[i] - 1;
      tally.balance += signs[i] * sums[i] - 1;
    }
  }
}

uint64_t BlocksToSample(const Reduction& reduction) {
  const bool is_gradient = IsFloat(reduction.dtype) && !reduction.is_buffer;
  return is_gradient ? (reduction.elements + kBlockElements - 1) / kBlockElements : 0;
}

}  // namespace

void OppositionFinder::Review(Round& round) {
  std::vector<Round::Seat>& seats = round.seats();
  if (!IsRobust(round.policy()) || seats.size() < kFewestToOutvote) return;
  // Adding a worker moves the map's other values.
  for (const Round::Seat& seat : seats) tallies_[seat.contribution.who.worker];
  std::vector<Tally*> by_seat;
  by_seat.reserve(seats.size());
  for (const Round::Seat& seat : seats) by_seat.push_back(&tallies_[seat.contribution.who.worker]);

  const Round::Work work = round.Gather();
  uint64_t blocks = 0;
  for (const Reduction& reduction : work.reductions) blocks += BlocksToSample(reduction);
  const uint64_t stride = std::max<uint64_t>(blocks / kBlocksPerRound, 1);
  uint64_t block = rounds_ % stride;
  for (const Reduction& reduction : work.reductions) {
    for (; block < BlocksToSample(reduction); block += stride)
      TallyBlock(reduction, block * kBlockElements, by_seat);
    block -= BlocksToSample(reduction);
  }

  if (++rounds_ % kRoundsPerVerdict == 0) Judge(round.policy().combine);
  for (Round::Seat& seat : seats)
    seat.opposes = seat.contribution.counts() && opponents_.contains(seat.contribution.who.worker);
}

void OppositionFinder::Judge(Combine combine) {
  std::vector<std::pair<double, std::string>> agreements;
  for (const auto& [worker, tally] : std::exchange(tallies_, {})) {
    if (tally.elements < kFewestElementsToJudge) continue;
    agreements.emplace_back(static_cast<double>(tally.balance) / static_cast<double>(tally.pairs),
                            worker);
  }
  std::ranges::sort(agreements);
  const absl::flat_hash_set<std::string> before = std::exchange(opponents_, {});
  if (agreements.empty()) return;
  // Near an optimum the gradients cancel out, so that all workers point against each other.
  const bool most_agree = agreements[agreements.size() / 2].first >= 0;
  const uint32_t most = TrimOf(combine, agreements.size());
  for (const auto& [agreement, worker] : agreements) {
    // A worker without a vote is not learned from, so an honest one soon agrees with the others.
    const bool opposes =
        before.contains(worker) ? agreement < 0 : most_agree && agreement < kOpposingAgreement;
    if (opposes && opponents_.size() < most) opponents_.insert(worker);
  }
}

}  // namespace gradwire::server
