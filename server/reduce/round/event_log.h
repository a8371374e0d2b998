// The log of what the workers of a model or a group have done lately, which Admin.GetActivity
// reads. It is kept only in memory.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "gradwire/activity.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// The latest events, in a bounded amount of memory. Joins and leaves are kept apart from the events
// of rounds, which would otherwise push them out within seconds. Thread-safe.
class EventLog {
 public:
  EventLog(MemoryBudget& memory, std::function<Moment()> now)
      : now_(std::move(now)), of_members_(memory), of_rounds_(memory) {}

  // Gives the events their times and sequence numbers, and appends them. A reader sees all of them
  // or none. Old events may be evicted.
  void Add(std::vector<WorkerEvent> events);
  // Forgets all but the joins and leaves, as when the model is deleted and its members stay.
  void ForgetRounds();

  // Returns the events whose sequence numbers are above `sequence`, oldest first.
  std::vector<WorkerEvent> After(uint64_t sequence) const;

 private:
  struct Part {
    explicit Part(MemoryBudget& budget) : memory(budget) {}
    void Trim(size_t max_events, size_t max_bytes);

    std::deque<WorkerEvent> events;
    size_t bytes = 0;
    RecordMemory memory;
  };

  const std::function<Moment()> now_;
  mutable absl::Mutex mutex_;
  Part of_members_ ABSL_GUARDED_BY(mutex_);
  Part of_rounds_ ABSL_GUARDED_BY(mutex_);
  uint64_t sequence_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
