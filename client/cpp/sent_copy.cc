#include "client/cpp/sent_copy.h"

#include <algorithm>

#include "client/cpp/threads.h"
#include "common/codec/delta.h"

namespace gradwire::internal {

std::vector<SentCopy::Update> SentCopy::Advance(const Layout& layout, size_t first,
                                                std::span<const std::byte* const> tensors,
                                                bool copies_all) {
  absl::MutexLock lock(mutex_);
  // A pool gives huge pages. This one ends with its last buffer, so it keeps no spares for long.
  const BufferPool pool;
  std::vector<std::pair<size_t, Copy*>> work;
  uint64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Layout::Entry& entry = layout[first + i];
    if (entry.plain_bytes() == 0) copies_.erase(entry.spec.name);
    if (entry.plain_bytes() == 0 || tensors[i] == nullptr) continue;
    Copy& copy = copies_[entry.spec.name];
    if (copy.spec != entry.spec) copy = {entry.spec, pool.Allocate(entry.plain_bytes())};
    work.emplace_back(i, &copy);
    bytes += entry.plain_bytes();
  }
  std::vector<Update> updates(tensors.size());
  RunOnThreads(work.size(), bytes, [&](size_t piece) {
    const auto [i, copy] = work[piece];
    updates[i] = AdvanceOne(*copy, {tensors[i], layout[first + i].plain_bytes()}, copies_all);
  });
  return updates;
}

SentCopy::Update SentCopy::AdvanceOne(Copy& copy, std::span<const std::byte> values,
                                      bool copies_all) {
  const std::span<std::byte> held(copy.bytes.get(), values.size());
  const DataType dtype = copy.spec.dtype;
  const State before = std::exchange(copy.state, State::kEmpty);
  const bool was_complete = before == State::kComplete || before == State::kCompleteAfterNoDelta;
  if (std::optional<std::string> delta =
          was_complete ? UpdateCopy(dtype, held, values) : std::nullopt) {
    copy.state = State::kComplete;
    return {std::move(delta), held};
  }
  const bool stays_dense = before == State::kCompleteAfterNoDelta ||
                           (before == State::kSamples && !FewDiffer(dtype, held, values));
  if (stays_dense && !copies_all) {
    CopySamples(values, held.data());
    copy.state = State::kSamples;
    return {};
  }
  std::ranges::copy(values, held.begin());
  copy.state = was_complete ? State::kCompleteAfterNoDelta : State::kComplete;
  return {std::nullopt, held};
}

void SentCopy::KeepOnly(const Layout& layout) {
  absl::MutexLock lock(mutex_);
  absl::erase_if(copies_, [&](const auto& copy) { return !layout.Find(copy.first); });
}

std::shared_ptr<SentCopy> SentCopies::Of(const std::string& model) {
  absl::MutexLock lock(mutex_);
  std::shared_ptr<SentCopy>& copy = copies_[model];
  if (!copy) copy = std::make_shared<SentCopy>();
  return copy;
}

void SentCopies::Drop(const std::string& model) {
  absl::MutexLock lock(mutex_);
  copies_.erase(model);
}

}  // namespace gradwire::internal
