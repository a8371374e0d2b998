// Defines TableMemory, which accounts for the memory of all queues and replays. TableStore owns it,
// and each table holds a Charge against it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// The tables' share (--table-memory) of the server's memory budget. A charge succeeds or fails
// immediately and never waits in the budget, so a full table blocks no other reservation.
// Thread-safe.
class TableMemory {
 public:
  // Says why a charge could not be raised.
  enum class Shortage : uint8_t {
    kNone,
    // The charge would exceed the tables' share.
    kShare,
    // The share has room, but models and transfers are using the server's memory.
    kServer,
  };

  // The memory that is charged to one table. The table's lock guards this object.
  class Charge {
   public:
    explicit Charge(TableMemory& memory) : memory_(memory) {}
    Charge(const Charge&) = delete;
    ~Charge() { Set(0); }

    uint64_t bytes() const { return bytes_; }
    // Sets the charge to `bytes` and returns kNone, or returns the shortage and changes nothing.
    // Lowering the charge always succeeds. Raising it must leave `spare` of the share free.
    Shortage Set(uint64_t bytes, uint64_t spare = 0) {
      return SetWithin(bytes, memory_.limit_ - std::min(spare, memory_.limit_));
    }
    // Like Set, but the tables may exceed their share by an eighth. This is for what a full queue
    // needs before it can be drained: the fields that stages add, and the last items of groups.
    Shortage SetWithHeadroom(uint64_t bytes);

   private:
    Shortage SetWithin(uint64_t bytes, uint64_t limit);

    TableMemory& memory_;
    uint64_t bytes_ = 0;
  };

  TableMemory(MemoryBudget& budget, uint64_t limit);

  uint64_t limit() const { return limit_; }
  uint64_t used() const;
  const BufferPool& pool() const { return budget_.pool(); }
  MemoryBudget& budget() const { return budget_; }

 private:
  const uint64_t limit_;
  MemoryBudget& budget_;
  const std::shared_ptr<Account> account_;
  mutable absl::Mutex mutex_;
  uint64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
