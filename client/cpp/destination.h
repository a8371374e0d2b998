#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/layout.h"

namespace gradwire::internal {

// A caller's tensors, checked, to receive into.
struct Targets {
  static absl::StatusOr<Targets> Of(std::span<const MutableTensorView> tensors);

  Layout layout;
  std::vector<std::span<std::byte>> bytes;
};

// Decides where whole tensors go. The shards that fill them share one. Thread-safe.
class Destination {
 public:
  using Chooser = std::function<absl::StatusOr<Targets>(const Layout&)>;
  using Places = std::vector<std::span<std::byte>>;

  // New memory.
  explicit Destination(BufferPool pool) : pool_(std::move(pool)) {}
  // Every tensor must have a target and, with `fill_all`, the reverse.
  Destination(const Targets& targets, bool fill_all) : targets_(&targets), fill_all_(fill_all) {}
  // The targets that `choose` gives for the first bundle's specs.
  explicit Destination(Chooser choose) : choose_(std::move(choose)), fill_all_(true) {}

  // One for each tensor, before any of its bytes is written.
  absl::StatusOr<Places> Place(const Layout& layout);
  // Of a layout that was placed in new memory.
  std::vector<Tensor> TensorsOf(const Layout& layout);

 private:
  Places Allocate(const BufferPool& pool, const Layout& layout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Places> MatchToTargets(const Layout& layout) const;

  const std::optional<BufferPool> pool_;
  const Chooser choose_;
  absl::Mutex mutex_;
  Targets chosen_;
  const Targets* targets_ = nullptr;
  const bool fill_all_ = false;
  absl::flat_hash_map<std::pair<std::string, uint64_t>, Buffer> allocated_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::internal
