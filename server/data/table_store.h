#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/data/queue.h"
#include "server/data/replay.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// The server's tables by name. Thread-safe; work on one never holds up another.
class TableStore {
 public:
  struct Limits {
    size_t tables;
    uint64_t memory;
  };

  TableStore(MemoryBudget& budget, Limits limits, std::function<Moment()> now);

  // With the same settings again, it changes nothing.
  absl::StatusOr<TableInfo> Create(const std::string& name, const TableSettings& settings);
  absl::StatusOr<std::shared_ptr<Table>> Find(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<Queue>> FindQueue(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<Replay>> FindReplay(std::string_view name) const;
  // In name order, those whose names come after `after`.
  std::vector<TableInfo> List(std::string_view after = "") const;
  absl::Status Delete(std::string_view name);

  const TableMemory& memory() const { return memory_; }

 private:
  uint64_t NewFirstId() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t max_tables_;
  const std::function<Moment()> now_;
  TableMemory memory_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>, std::less<>> tables_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_first_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
