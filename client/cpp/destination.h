// Decides which memory downloaded tensors are written to: the caller's own tensors, or new buffers.
// Incoming (incoming.h) asks a Destination once it has received the specs.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/layout.h"

namespace gradwire::internal {

// The caller's tensors that a download is written into. `bytes[i]` is the memory of `layout[i]`.
struct Targets {
  // Fails if a spec is invalid or does not match the size of its tensor's memory.
  static absl::StatusOr<Targets> Of(std::span<const MutableTensorView> tensors);

  Layout layout;
  std::vector<std::span<std::byte>> bytes;
};

// Records which versions a call has begun to write over the caller's tensors, so that its error can
// say what they contain if it fails midway. Thread-safe.
class Overwrite {
 public:
  // `held` is the number of the version that the tensors held before the call, if that is known.
  explicit Overwrite(std::optional<uint64_t> held) : held_(held) {}

  void Begin(uint64_t version);
  bool begun() const;
  // Returns `failure`, extended with the versions that the tensors are a mix of if writing began.
  absl::Status Explain(const absl::Status& failure) const;

 private:
  const std::optional<uint64_t> held_;
  mutable absl::Mutex mutex_;
  std::set<uint64_t> versions_ ABSL_GUARDED_BY(mutex_);
};

// Provides the memory for the whole tensors of one download. All shards share one Destination, and
// each fills its own part of every tensor. Thread-safe.
class Destination {
 public:
  using Chooser = std::function<absl::StatusOr<Targets>(const Layout&)>;
  using Places = std::vector<std::span<std::byte>>;

  // Allocates new memory from `pool`.
  explicit Destination(BufferPool pool) : pool_(std::move(pool)) {}
  // Writes into `targets`. Every tensor received must have a target. With `fill_all`, every target
  // must also be received.
  Destination(const Targets& targets, bool fill_all, Overwrite& overwrite)
      : overwrite_(&overwrite), targets_(&targets), fill_all_(fill_all) {}
  // Writes into the targets that `choose` returns. It is called with the first layout to arrive.
  Destination(Chooser choose, Overwrite& overwrite)
      : choose_(std::move(choose)), overwrite_(&overwrite), fill_all_(true) {}

  // Returns the memory for each tensor in `layout`, or an error if they do not match the targets.
  // Call this before writing any bytes. `version` is the version number to record in the Overwrite.
  absl::StatusOr<Places> Place(const Layout& layout, uint64_t version);
  // Returns the caller's tensors, once Place has succeeded. Null for new memory.
  const Targets* targets() const { return targets_; }
  // Returns the tensors that Place allocated for `layout`, or none if they went into targets.
  std::vector<Tensor> TensorsOf(const Layout& layout);

 private:
  Places Allocate(const BufferPool& pool, const Layout& layout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::optional<BufferPool> pool_;
  const Chooser choose_;
  Overwrite* const overwrite_ = nullptr;
  absl::Mutex mutex_;
  Targets chosen_;
  const Targets* targets_ = nullptr;
  const bool fill_all_ = false;
  absl::flat_hash_map<std::pair<std::string, uint64_t>, Buffer> allocated_ ABSL_GUARDED_BY(mutex_);
};

// Copies tensors that have already been received into `targets`. Nothing is copied unless they
// match as a Destination requires.
absl::Status CopyInto(const Targets& targets, bool fill_all, std::span<const Tensor> tensors);

}  // namespace gradwire::internal
