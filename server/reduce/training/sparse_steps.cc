#include "server/reduce/training/sparse_steps.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/codec/sparse_step.h"
#include "server/reduce/round/overlap.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {

Task<absl::Status> SparseStep::Apply(const PreparedStep& step,
                                     const AnswerEarly& /*answer_early*/) {
  GW_CO_RETURN_IF_ERROR(co_await ApplyRound(step.environment, step.round, step.record, step.pass,
                                            step.gradient_scale, step.reduced, *step.next->bundle));
  const Plan& plan = step.plan;
  const Bundle& current = step.current->bundle->contents();
  const Bundle& next = step.next->bundle->contents();
  constexpr uint64_t kPieceElements = 64 * kBlockElements;
  // Each piece is a place, and the first of its elements.
  std::vector<std::pair<uint32_t, uint64_t>> pieces;
  for (const uint32_t place : step.reduced) {
    const Layout::Entry& entry = (*plan.layout)[place];
    const uint64_t whole =
        entry.spec.part ? DenseElements({.shape = entry.spec.part->shape}) : entry.elements;
    if (!plan.ParameterOf(place) || whole <= kLargestPublishedWhole ||
        std::ranges::binary_search(step.written, place)) {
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
  co_return co_await Sweep(step.environment.executor, pieces.size(), hold_back);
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
