// The log of the closed rounds of a model or a group. The History and GetActivity calls read it,
// and so do a model's checkpoints.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "gradwire/training.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

using RecordPtr = std::shared_ptr<const RoundRecord>;

// The records of the latest rounds, in a bounded amount of memory. Thread-safe.
class History {
 public:
  // The newest value of each metric, for the first kMaxMetrics names, and the newest gradient norm.
  struct Latest {
    Metrics metrics;
    std::optional<double> gradient_norm;
  };

  History(MemoryBudget& memory, size_t max_bytes) : max_bytes_(max_bytes), memory_(memory) {}

  // Appends a record, whose number must be higher than the last. Old records may be evicted.
  void Add(RecordPtr record);

  // Returns the round's record. If it has been evicted, the result has only `number` set. The
  // records' numbers must have no gaps, as a model's have none.
  RecordPtr Find(uint64_t number) const;
  // Returns the oldest records numbered above `number`, as many as fit in one message.
  std::vector<RecordPtr> After(uint64_t number) const;
  std::vector<RecordPtr> All() const;
  uint64_t last_number() const;
  Latest latest() const;
  Signal& added() { return added_; }

 private:
  const size_t max_bytes_;
  Signal added_;
  mutable absl::Mutex mutex_;
  std::deque<RecordPtr> records_ ABSL_GUARDED_BY(mutex_);
  Latest latest_ ABSL_GUARDED_BY(mutex_);
  RecordMemory memory_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
