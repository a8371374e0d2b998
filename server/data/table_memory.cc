#include "server/data/table_memory.h"

#include <algorithm>

namespace gradwire::server {

TableMemory::Shortage TableMemory::Charge::SetWithHeadroom(uint64_t bytes) {
  const uint64_t limit = memory_.limit_;
  return SetWithin(bytes, limit + std::min(limit / 8, UINT64_MAX - limit));
}

TableMemory::Shortage TableMemory::Charge::SetWithin(uint64_t bytes, uint64_t limit) {
  absl::MutexLock lock(memory_.mutex_);
  const uint64_t others = memory_.used_ - bytes_;
  if (bytes > bytes_ && bytes > limit - std::min(others, limit)) return Shortage::kShare;
  if (!memory_.account_->SetFloor(others + bytes, 0, "").ok()) return Shortage::kServer;
  memory_.used_ = others + bytes;
  bytes_ = bytes;
  return Shortage::kNone;
}

TableMemory::TableMemory(MemoryBudget& budget, uint64_t limit)
    : limit_(limit), budget_(budget), account_(budget.NewAccount()) {}

uint64_t TableMemory::used() const {
  absl::MutexLock lock(mutex_);
  return used_;
}

}  // namespace gradwire::server
