#include "server/reduce/training/sparse_steps.h"

#include <algorithm>

#include "common/codec/sparse_step.h"
#include "common/tensor/topk_specs.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {

Task<absl::Status> HoldBackChanges(Executor& executor, const Plan& plan,
                                   std::span<const uint32_t> stepped,
                                   std::span<const uint32_t> written, const Bundle& current,
                                   const Bundle& next) {
  constexpr uint64_t kPieceElements = 64 * kBlockElements;
  // Each piece is a place, and the first of its elements.
  std::vector<std::pair<uint32_t, uint64_t>> pieces;
  for (const uint32_t place : stepped) {
    const Layout::Entry& entry = (*plan.layout)[place];
    const uint64_t whole =
        entry.spec.part ? DenseElements({.shape = entry.spec.part->shape}) : entry.elements;
    if (!plan.ParameterOf(place) || whole <= kLargestPublishedWhole ||
        std::ranges::binary_search(written, place)) {
      continue;
    }
    for (uint64_t first = 0; first < entry.elements; first += kPieceElements)
      pieces.emplace_back(place, first);
  }
  const auto hold_back = [&](size_t piece) {
    const auto [place, first] = pieces[piece];
    const Layout::Entry& entry = (*plan.layout)[place];
    const uint64_t at = first * SizeOf(entry.spec.dtype);
    KeepLargestChanges(entry.spec.dtype, current.tensors[place].get() + at,
                       next.tensors[place].get() + at,
                       std::min(kPieceElements, entry.elements - first));
  };
  co_return co_await Sweep(executor, pieces.size(), hold_back);
}

BundleView WithDeltas(BundleView whole, const Bundle& deltas) {
  ViewBuilder view;
  for (const uint32_t tensor : *whole.selection) {
    const bool stays_whole = whole.bundle->layout()[tensor].spec.is_buffer || whole.IsExact(tensor);
    const Bundle& from = stays_whole ? whole.bundle->contents() : deltas;
    if (!view.Add((*from.layout)[tensor].spec, from.tensors[tensor]).ok()) return whole;
  }
  return std::move(view).Build(whole.bundle);
}

}  // namespace gradwire::server
