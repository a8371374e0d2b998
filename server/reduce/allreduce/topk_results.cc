#include "server/reduce/allreduce/topk_results.h"

#include <algorithm>
#include <cmath>

#include "common/base/status_macros.h"
#include "common/codec/topk.h"
#include "common/tensor/topk_specs.h"
#include "gradwire/rows.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

// The bytes of each top-k tensor of a result, indexed like its rows, and what pays for them.
struct PackedResults {
  std::vector<std::string> bytes;
  std::vector<Reservation> charge;
};

// Returns the largest factor with which a contribution enters the result.
double LargestShare(Round& round) {
  double largest = 0;
  double total = 0;
  for (const Round::Seat& seat : round.seats()) {
    if (!seat.contribution.counts()) continue;
    largest = std::max(largest, seat.contribution.who.weight);
    total += seat.contribution.who.weight;
  }
  return round.policy().sum ? largest : largest / total;
}

}  // namespace

void TopKResults::Note(const Contribution& contribution) {
  const Layout& sent = *contribution.sent.layout;
  for (uint32_t i = 0; sent.has_sparse() && i < sent.size(); ++i) {
    if (!sent[i].is_sparse()) continue;
    packs_.try_emplace(sent[i].spec.name, true).first->second &=
        std::ranges::binary_search(contribution.unpacked, i);
  }
}

bool TopKResults::any() const {
  return std::ranges::any_of(packs_, [](const auto& each) { return each.second; });
}

Task<absl::StatusOr<BundleView>> TopKResults::Pack(Executor& executor, Round& round,
                                                   BundleView result,
                                                   std::span<Reservation> room) const {
  const Bundle& rows = result.bundle->contents();
  const auto packs = [&](size_t i) {
    const TensorSpec& spec = (*rows.layout)[i].spec;
    return IsRows(spec) && packs_.contains(spec.name) && packs_.at(spec.name);
  };
  // Each block has its own exponent, so the unit needs only the share's mantissa. A unit between 1
  // and 2 leaves the blocks' exponents their whole range.
  int exponent = 0;
  const double unit = 2 * std::frexp(LargestShare(round), &exponent);
  const auto packed =
      std::make_shared<PackedResults>(std::vector<std::string>(rows.layout->size()));
  const auto pack = [&](size_t i) {
    if (!packs(i)) return;
    const TensorSpec& spec = (*rows.layout)[i].spec;
    packed->bytes[i] = PackEntries(
        spec.dtype, {reinterpret_cast<const int64_t*>(rows.tensors[i - 1].get()), spec.shape[0]},
        rows.tensors[i].get(), spec.part ? spec.part->first_element : 0, DenseElements(spec), unit);
  };
  GW_CO_RETURN_IF_ERROR(co_await Sweep(executor, rows.layout->size(), pack));

  ViewBuilder view;
  for (const uint32_t i : *result.selection) {
    if (rows.layout->HoldsIndices(i) && packs(i + 1)) continue;
    const TensorSpec& spec = (*rows.layout)[i].spec;
    std::string& bytes = packed->bytes[i];
    const Buffer values(packed, reinterpret_cast<std::byte*>(bytes.data()));
    GW_CO_RETURN_IF_ERROR(packs(i) ? view.Add(TopKSpec(DenseSpec(spec), bytes.size()), values)
                                   : view.AddFrom(result, i));
  }
  uint64_t size = 0;
  for (const std::string& bytes : packed->bytes) size += bytes.size();
  for (Reservation& each : room) packed->charge.push_back(each.Split(size / room.size() + 1));
  co_return std::move(view).Build();
}

}  // namespace gradwire::server
