// Applies a downloaded bundle that has deltas to a caller's tensors, for both clients.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/delta.h"
#include "common/tensor/layout.h"

namespace gradwire::internal {

// One server's deltas and whole tensors, checked and ready to be written.
class Patch {
 public:
  // `received[i]` has the bytes of `sent[i]`, or is null for a tensor that needs no writing. Those
  // of whole tensors must outlive the patch. Fails if any delta is malformed.
  static absl::StatusOr<Patch> Of(const Layout& sent, std::span<const std::byte* const> received);

  // The dense tensors that the bundle stands for.
  const Layout& layout() const { return layout_; }

  // Writes to the memory of the tensors from index `first` on, and skips the null ones. Returns the
  // indices of those that did not hold what their delta starts from. They are left as they were.
  std::vector<uint32_t> Apply(size_t first, std::span<std::byte* const> tensors) const;

 private:
  struct Change {
    std::optional<UnpackedDelta> delta;
    const std::byte* whole = nullptr;
  };

  Layout layout_;
  std::vector<Change> changes_;
};

}  // namespace gradwire::internal
