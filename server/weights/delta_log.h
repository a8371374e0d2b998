// Defines DeltaLog, which remembers how a model's tensors have changed lately. A reader that is
// behind gets deltas from it, although the model no longer keeps that reader's version.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/delta.h"
#include "server/runtime/async_mutex.h"
#include "server/runtime/future.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/task.h"
#include "server/weights/snapshot.h"

namespace gradwire::server {

// The recent deltas of each tensor, up to one version. Each new version gets a new log, which
// shares the deltas of the one before. Thread-safe.
//
// A log takes only memory that the budget can spare. Without it, tensors are sent whole.
class DeltaLog : public std::enable_shared_from_this<DeltaLog> {
 public:
  // One new version.
  struct Change {
    const Snapshot& before;
    const Snapshot& after;
    // The bundle of a push that had deltas, or null.
    const Bundle* sent = nullptr;
    // If false, the log keeps no deltas. It only notes which tensors still have the same memory.
    bool keeps_deltas = false;
  };

  // Returns the log that follows `earlier`, which may be null. Await it on the executor.
  static Task<std::shared_ptr<DeltaLog>> After(Executor& executor, MemoryBudget& memory,
                                               std::shared_ptr<const DeltaLog> earlier,
                                               Change change);

  // Use After instead.
  DeltaLog(Executor& executor, MemoryBudget& memory, const Snapshot& newest);

  // Returns the checksum of tensor `index` of `snapshot`. It is found once for as long as the
  // tensor does not change.
  uint64_t ChecksumIn(const Snapshot& snapshot, uint32_t index) const;

  // Returns `target` as a bundle with the same order, in which each tensor is its delta from
  // version `base` if that is known and worth sending. Returns null if none is. Readers with the
  // same `base` share the result.
  Future<absl::StatusOr<std::shared_ptr<SharedBundle>>> Since(uint64_t base, SnapshotPtr target);

 private:
  // A delta's bytes, which are charged to the budget for as long as they live.
  struct Delta {
    Buffer memory;
    size_t size = 0;
    // The number of the version that the delta leads to.
    uint64_t version = 0;

    ByteSpan bytes() const { return {memory.get(), size}; }
  };
  using Chain = std::vector<Delta>;

  struct Entry {
    // The oldest version from which the chain leads to the newest.
    uint64_t since = 0;
    // In order of version, for only the versions that changed the tensor. Null if it is empty.
    std::shared_ptr<const Chain> chain;
    // Of the newest values, or 0 until it is needed.
    mutable std::atomic<uint64_t> checksum = 0;
  };

  struct Reply {
    uint64_t base;
    uint64_t target;
    std::shared_ptr<SharedBundle> bundle;
  };

  // Returns the entry that covers `tensor` in version `number`, or null.
  const Entry* Find(const Layout::Entry& tensor, uint64_t number) const;
  // Returns a Delta with no memory if there is no room.
  Delta Store(ByteSpan bytes, uint64_t version) const;
  // Makes `entry` cover one more change to its tensor, or only the newest version if `delta` has no
  // memory.
  void Extend(Entry& entry, const Layout::Entry& tensor, Delta delta) const;
  Delta Compare(const Layout::Entry& tensor, const std::byte* before, const std::byte* after) const;
  Delta DeltaOf(const Snapshot& target, uint32_t index, uint64_t base) const;
  Task<std::shared_ptr<SharedBundle>> MakeReply(uint64_t base, const Snapshot& target);
  Detached LockAndReply(std::shared_ptr<DeltaLog> self, uint64_t base, SnapshotPtr target,
                        Promise<absl::StatusOr<std::shared_ptr<SharedBundle>>> promise);

  Executor& executor_;
  MemoryBudget& memory_;
  const uint64_t newest_;
  const std::shared_ptr<const Layout> layout_;
  // Indexed like `layout_`, whose footprint covers their memory.
  std::vector<Entry> entries_;
  // The lowest `since` of any tensor.
  uint64_t oldest_;

  AsyncMutex replying_;
  // The latest replies, oldest first. Guarded by `replying_`.
  std::deque<Reply> replies_;
};

}  // namespace gradwire::server
