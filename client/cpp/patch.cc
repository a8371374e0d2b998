#include "client/cpp/patch.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "client/cpp/threads.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/tensor/delta_specs.h"

namespace gradwire::internal {
namespace {

// Tensors are shared out among threads in pieces of this size, which is a whole number of blocks.
constexpr uint64_t kPatchPieceBytes = 4 * kMiB;

}  // namespace

absl::StatusOr<Patch> Patch::Of(const Layout& sent, std::span<const std::byte* const> received) {
  Patch patch;
  GW_ASSIGN_OR_RETURN(patch.layout_, DenseLayout(sent));
  patch.changes_.resize(sent.size());
  for (size_t i = 0; i < sent.size(); ++i) {
    if (sent[i].is_alias()) continue;
    if (!sent[i].is_sparse()) {
      patch.changes_[i].whole = received[i];
      continue;
    }
    const Layout::Entry& dense = patch.layout_[i];
    absl::StatusOr<UnpackedDelta> delta =
        UnpackedDelta::Of(dense.spec.dtype, dense.plain_bytes(),
                          {received[i], received[i] != nullptr ? sent[i].plain_bytes() : 0});
    if (!delta.ok()) return BadDelta(dense.spec, delta.status());
    patch.changes_[i].delta = *std::move(delta);
  }
  return patch;
}

std::vector<uint32_t> Patch::Apply(size_t first, std::span<std::byte* const> tensors) const {
  // Each piece is an index into `tensors`, and an offset in bytes.
  std::vector<std::pair<size_t, uint64_t>> pieces;
  uint64_t bytes = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Change& change = changes_[first + i];
    if (tensors[i] == nullptr || (!change.delta && change.whole == nullptr)) continue;
    const uint64_t size = layout_[first + i].plain_bytes();
    for (uint64_t at = 0; at < size; at += kPatchPieceBytes) pieces.emplace_back(i, at);
    bytes += size;
  }
  std::vector<std::atomic<uint64_t>> checksums(tensors.size());
  RunOnThreads(pieces.size(), bytes, [&](size_t piece) {
    const auto [i, at] = pieces[piece];
    const Change& change = changes_[first + i];
    if (!change.delta) {
      const uint64_t size = std::min(kPatchPieceBytes, layout_[first + i].plain_bytes() - at);
      std::memcpy(tensors[i] + at, change.whole + at, size);
      return;
    }
    const size_t block = change.delta->block_bytes();
    checksums[i] += change.delta->Apply(
        tensors[i], at / block, std::min((at + kPatchPieceBytes) / block, change.delta->blocks()));
  });
  std::vector<uint32_t> mismatched;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::optional<UnpackedDelta>& delta = changes_[first + i].delta;
    if (tensors[i] == nullptr || !delta || checksums[i] == delta->checksum()) continue;
    delta->Revert(tensors[i]);
    mismatched.push_back(static_cast<uint32_t>(first + i));
  }
  return mismatched;
}

}  // namespace gradwire::internal
