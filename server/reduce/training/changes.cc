#include "server/reduce/training/changes.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "gradwire/rows.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

bool HoldsWhatWasPushed(const std::optional<Version>& base, const Snapshot& snapshot) {
  return base && snapshot.InEpoch(*base) && base->number >= snapshot.pushed_at &&
         base->number <= snapshot.info.version.number;
}

// Returns `dense` with the rows in `changed` in place of their tensors.
absl::StatusOr<BundleView> WithRows(const BundleView& dense,
                                    const std::map<uint32_t, ChangedRows::Rows>& changed,
                                    const std::map<uint32_t, ChangedRows>& tracked) {
  ViewBuilder view;
  for (const uint32_t tensor : *dense.selection) {
    const Layout::Entry& entry = dense.bundle->layout()[tensor];
    const auto found = changed.find(entry.owner);
    if (found == changed.end()) {
      GW_RETURN_IF_ERROR(view.AddFrom(dense, tensor));
      continue;
    }
    const ChangedRows::Rows& rows = found->second;
    auto [indices, values] = RowSpecs(entry.spec, rows.count, tracked.at(entry.owner).width());
    if (!entry.is_alias()) GW_RETURN_IF_ERROR(view.Add(std::move(indices), rows.indices));
    GW_RETURN_IF_ERROR(view.Add(std::move(values), entry.is_alias() ? nullptr : rows.values));
  }
  return std::move(view).Build(dense.bundle);
}

}  // namespace

void Changes::Follow(const Plan& plan, const Snapshot& snapshot) {
  auto planned = std::make_shared<Selection>();
  for (const uint32_t tensor : *snapshot.all) {
    const bool earlier = planned_ && std::ranges::binary_search(*planned_, tensor);
    if (earlier || plan.Changes(tensor)) planned->push_back(tensor);
  }
  // Reuse `snapshot.all` if the lists are equal, so that pulls and steps share one encoded copy.
  planned_ = *planned == *snapshot.all ? snapshot.all : planned;
  reduced_in_.resize(plan.training.fragments > 1 ? snapshot.layout().size() : 0,
                     snapshot.info.version.number);
}

void Changes::NoteReduced(std::span<const uint32_t> tensors, uint64_t number) {
  if (reduced_in_.empty()) return;
  for (const uint32_t tensor : tensors) reduced_in_[tensor] = number;
}

void Changes::NoteWrite(uint32_t tensor, uint64_t number, bool stepped) {
  writes_[tensor] = {number, stepped};
}

void Changes::FollowRows(uint32_t tensor, uint64_t width, const Snapshot& current,
                         Account& account) {
  if (rows_.contains(tensor)) return;
  if (std::optional<ChangedRows> rows = ChangedRows::Follow(current.layout()[tensor], width,
                                                            current.info.version.number, account)) {
    rows_.emplace(tensor, *std::move(rows));
  }
}

Task<absl::Status> Changes::NoteStep(Executor& executor, const Snapshot& before,
                                     const Snapshot& after) {
  for (auto& tracked : rows_) {
    const std::byte* was = before.bundle->contents().tensors[tracked.first].get();
    const std::byte* is = after.bundle->contents().tensors[tracked.first].get();
    if (was == is) continue;
    GW_CO_RETURN_IF_ERROR(co_await Sweep(executor, tracked.second.slice_count(), [&](size_t slice) {
      tracked.second.Compare(slice, was, is, after.info.version.number);
    }));
  }
  co_return absl::OkStatus();
}

BundleView Changes::RowsSince(const std::optional<Version>& base, const Snapshot& snapshot,
                              std::span<const std::string> names, Account& account) {
  BundleView dense = Since(base, snapshot);
  if (names.empty() || !base || !HoldsWhatWasPushed(base, snapshot)) return dense;
  std::set<uint32_t> asked;
  for (const std::string& name : names) {
    const std::optional<uint32_t> tensor = snapshot.layout().Find(name);
    if (tensor && !dense.IsExact(*tensor)) asked.insert(snapshot.layout()[*tensor].owner);
  }
  const std::tuple key(base->number, snapshot.info.version.number, asked);
  if (const std::shared_ptr<SharedBundle> made = last_rows_.bundle.lock();
      made && last_rows_.key == key) {
    return {.bundle = made,
            .selection = last_rows_.selection,
            .exact = last_rows_.exact,
            .source = dense.bundle};
  }
  std::map<uint32_t, ChangedRows::Rows> changed;
  for (const auto& [tensor, tracked] : rows_) {
    if (!asked.contains(tensor)) continue;
    const std::byte* values = snapshot.bundle->contents().tensors[tensor].get();
    if (std::optional<ChangedRows::Rows> rows = tracked.Since(base->number, values, account))
      changed.emplace(tensor, *std::move(rows));
  }
  if (changed.empty()) return dense;
  // This fails only if the model has a tensor that is named like another's indices.
  BundleView view = WithRows(dense, changed, rows_).value_or(dense);
  last_rows_ = {key, view.bundle, view.selection, view.exact};
  return view;
}

BundleView Changes::Since(const std::optional<Version>& base, const Snapshot& snapshot) {
  const bool holds_the_rest = HoldsWhatWasPushed(base, snapshot);
  if (writes_.empty() && reduced_in_.empty())
    return {snapshot.bundle, holds_the_rest ? planned_ : snapshot.all};
  const uint64_t base_number = base ? base->number : 0;
  Selection selection;
  Selection exact;
  for (const uint32_t tensor : *snapshot.all) {
    const Layout::Entry& entry = snapshot.layout()[tensor];
    const auto write = writes_.find(entry.owner);
    const bool written = write != writes_.end();
    const bool news = written && (!holds_the_rest || write->second.number > base_number);
    // A worker's own buffers change with every forward pass, so it always gets the run's.
    const bool rests =
        !reduced_in_.empty() && reduced_in_[entry.owner] <= base_number && !entry.spec.is_buffer;
    if (holds_the_rest && !news && (rests || !std::ranges::binary_search(*planned_, tensor)))
      continue;
    selection.push_back(tensor);
    // Send written tensors without lossy encoding. A worker's next write starts from the values
    // that it receives, so rounding errors would accumulate.
    if (news || (written && !write->second.stepped)) exact.push_back(tensor);
  }
  if (!last_selection_ || *last_selection_ != selection || *last_exact_ != exact) {
    last_selection_ = std::make_shared<Selection>(std::move(selection));
    last_exact_ = std::make_shared<Selection>(std::move(exact));
  }
  return {.bundle = snapshot.bundle, .selection = last_selection_, .exact = last_exact_};
}

}  // namespace gradwire::server
