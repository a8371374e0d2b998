// Defines TableStore, the registry of the server's queues and replays. The Data service's handlers
// use it to create, find and delete tables, and the journal to restore them at startup.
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

// Holds the server's tables by name. Thread-safe. Work on one table never blocks another.
class TableStore {
 public:
  struct Limits {
    // The most tables in the store (--max-tables).
    size_t tables;
    // The bytes that all tables share (--table-memory).
    uint64_t memory;
  };

  // If `journal` is null, creating a durable table fails.
  TableStore(MemoryBudget& budget, Limits limits, std::function<Moment()> now, Journal* journal);

  // Creates a table. If it already exists, succeeds without a change if the settings are the same,
  // and fails with SETTINGS_CONFLICT otherwise.
  absl::StatusOr<TableInfo> Create(const std::string& name, const TableSettings& settings);
  absl::StatusOr<std::shared_ptr<Table>> Find(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<Queue>> FindQueue(std::string_view name) const;
  absl::StatusOr<std::shared_ptr<Replay>> FindReplay(std::string_view name) const;
  // Returns the tables whose names sort after `after`, in name order.
  std::vector<std::shared_ptr<Table>> List(std::string_view after = "") const;
  absl::Status Delete(std::string_view name);
  // Drops the queues' incomplete groups that have timed out. Call it frequently.
  void Tick() const;

  // Returns a future that is set once all changes so far to durable tables are on disk, or writing
  // them has failed. The store must have a journal.
  Future<absl::Status> Flush() { return journal_->Flush(); }
  // Recreates a durable table at startup, still empty. `next_id` is the first id that the table had
  // not used, according to the disk.
  absl::StatusOr<std::shared_ptr<Table>> Restore(const std::string& name,
                                                 const TableSettings& settings, uint64_t next_id);

  const TableMemory& memory() const { return memory_; }

 private:
  // Returns the table called `name`, creating it if necessary with a first id of at least
  // `least_id`.
  absl::StatusOr<std::shared_ptr<Table>> FindOrAdd(const std::string& name,
                                                   const TableSettings& settings,
                                                   uint64_t least_id);
  uint64_t NewFirstId() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t max_tables_;
  const std::function<Moment()> now_;
  Journal* const journal_;
  TableMemory memory_;
  mutable absl::Mutex mutex_;
  std::map<std::string, std::shared_ptr<Table>, std::less<>> tables_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_first_id_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
