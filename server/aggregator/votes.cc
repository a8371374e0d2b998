#include "server/aggregator/votes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <vector>

#include "server/aggregator/element_types.h"
#include "server/aggregator/slices.h"

namespace gradwire::server {
namespace {

// Workers often send identical values, which one memcmp per block of this many elements detects.
constexpr uint64_t kBallotBlock = 1024;

// Copies a block of a tensor to `to`. A float buffer may be sent in another type than the model's.
template <typename Number>
void ReadNumbers(const std::byte* tensor, DataType dtype, uint64_t first, uint64_t count,
                 Number* to) {
  WithElementType(dtype, [&]<typename Sent>(Sent /*type*/) {
    const Sent* from = reinterpret_cast<const Sent*>(tensor) + first;
    if constexpr (std::is_same_v<Sent, Number>) {
      std::copy_n(from, count, to);
    } else if constexpr (!std::is_integral_v<Sent> && !std::is_integral_v<Number>) {
      std::transform(from, from + count, to, [](Sent value) { return static_cast<Number>(value); });
    } else {
      throw std::logic_error("the terms of a vote differ in type");
    }
  });
}

// Returns the median of `votes`, or of the two middle ones the one nearer to `pivot`.
template <typename Number>
Number MiddleVote(std::vector<Number>& votes, Number pivot) {
  const auto upper = votes.begin() + std::ssize(votes) / 2;
  std::ranges::nth_element(votes, upper);
  if (votes.size() % 2 == 1) return *upper;
  const Number low = *std::max_element(votes.begin(), upper);
  if (pivot <= low || pivot >= *upper) return pivot <= low ? low : *upper;
  const auto middle = static_cast<double>(low) / 2 + static_cast<double>(*upper) / 2;
  return static_cast<double>(pivot) <= middle ? low : *upper;
}

template <typename Stored>
void VoteOnBlocks(const Reduction& reduction, Vote vote, uint64_t first, uint64_t stop) {
  using Number = std::conditional_t<std::is_integral_v<Stored>, Stored, double>;
  const size_t terms = reduction.terms.size();
  const uint64_t block = std::min(kBallotBlock, stop - first);
  // The values are copied first, because a worker may be changing them in shared memory.
  std::vector<Number> sent(terms * block);
  std::vector<Number> current(block);
  std::vector<Number> votes;
  for (; first < stop; first += block) {
    const uint64_t count = std::min(block, stop - first);
    if (reduction.current != nullptr)
      ReadNumbers(reduction.current, reduction.dtype, first, count, current.data());
    size_t alike = 0;
    for (size_t i = 0; i < terms; ++i) {
      const Term& term = reduction.terms[i];
      ReadNumbers(term.wire, term.format.dtype, first, count, &sent[i * block]);
      if (std::memcmp(&sent[i * block], sent.data(), count * sizeof(Number)) == 0) ++alike;
    }
    const bool first_wins = 2 * alike > terms + vote.absent;
    Stored* output = reinterpret_cast<Stored*>(reduction.output) + first;
    for (uint64_t element = 0; element < count; ++element) {
      if (first_wins && !std::isnan(sent[element])) {
        output[element] = static_cast<Stored>(sent[element]);
        continue;
      }
      const Number pivot = current[element];
      votes.assign(vote.absent, pivot);
      for (size_t i = 0; i < terms; ++i) {
        const Number value = sent[i * block + element];
        if (!std::isnan(value) || reduction.current != nullptr)
          votes.push_back(std::isnan(value) ? pivot : value);
      }
      // A current value that is NaN has no place in an order. It stays while it has half the votes.
      const size_t unordered = std::erase_if(votes, [](Number each) { return std::isnan(each); });
      const Number undecided = unordered > 0 ? pivot : sent[element];
      output[element] =
          static_cast<Stored>(votes.size() > unordered ? MiddleVote(votes, pivot) : undecided);
    }
  }
}

}  // namespace

void VoteOnHost(const Reduction& reduction, Vote vote, uint64_t first, uint64_t count) {
  WithElementType(reduction.dtype, [&]<typename Stored>(Stored /*type*/) {
    VoteOnBlocks<Stored>(reduction, vote, first, first + count);
  });
}

void VoteOnWrites(const Reduction& writes, Vote vote) {
  if (IsFloatOrComplex(writes.dtype)) {
    Reduction real = writes;
    for (Term& term : real.terms) term.format.dtype = writes.dtype;
    real = AsReal({std::move(real)}).front();
    return VoteOnHost(real, vote, 0, real.elements);
  }
  // Other tensors may hold packed values, which cannot be mixed, so a majority must agree on all of
  // the tensor. Boyer and Moore's vote finds the only term that can have one.
  const size_t bytes = writes.elements * SizeOf(writes.dtype);
  const std::byte* leader = nullptr;
  const auto agrees = [&](const Term& term) { return std::memcmp(term.wire, leader, bytes) == 0; };
  size_t lead = 0;
  for (const Term& term : writes.terms) {
    if (lead == 0) leader = term.wire;
    lead = agrees(term) ? lead + 1 : lead - 1;
  }
  const size_t support = std::ranges::count_if(writes.terms, agrees);
  const bool wins = 2 * support > writes.terms.size() + vote.absent;
  std::memmove(writes.output, wins ? leader : writes.current, bytes);
}

}  // namespace gradwire::server
