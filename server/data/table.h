// Defines Table, the base class of Queue and Replay. It holds a table's settings and counts, its
// memory charge, and the log that recognizes retried Puts. TableStore owns the tables.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/table.h"
#include "server/data/journal.h"
#include "server/data/table_memory.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// Returns the TABLE_NOT_FOUND error for `name`.
absl::Status TableNotFound(std::string_view name);

// The state that queues and replays have in common. Thread-safe. No method waits for room or for
// data: a caller that needs either sleeps on changed() and tries again.
class Table {
 public:
  // The table numbers its items or rows from `first_id`. `journal` is null unless it is durable.
  Table(std::string name, TableSettings settings, uint64_t first_id, TableMemory& memory,
        Journal* journal);
  virtual ~Table() = default;

  const std::string& name() const { return name_; }
  const TableSettings& settings() const { return settings_; }
  // Raised by any change that might let a waiting caller proceed.
  Signal& changed() { return changed_; }
  // Raised when the table is deleted.
  Signal& deleted() { return deletion_; }

  TableInfo info() const;
  // Like info(), but the running totals count only since this process started.
  TableInfo InfoSinceStart() const;
  // Returns OK, or TABLE_NOT_FOUND once the table is deleted.
  absl::Status status() const;
  // Returns the result to send if `request` repeats an earlier Put, or nullopt if it is new.
  absl::StatusOr<std::optional<PutResult>> Repeated(const RequestId& request) const;
  // Returns whether a Put of this size would be admitted without waiting. Unless `group_size` is 0,
  // it is the first Put of such a group.
  virtual bool HasRoom(uint64_t size_bytes, uint64_t group_size) = 0;
  // Drops whatever has timed out. Call it frequently.
  virtual void Tick() {}
  void Delete();

  // These two load a durable table at startup. Call Restore for each record in key order, and then
  // call RestoreCounts once.
  virtual absl::Status Restore(const PutRecord& record) = 0;
  void RestoreCounts(uint64_t added, Journal::Departures departures,
                     const Journal::Receipts::Saved& receipts);

 protected:
  // Frees the table's contents after its deletion, except for items that consumers still hold.
  virtual void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) = 0;

  absl::Status StatusLocked() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Fails if the table is deleted, or if it is durable and writes to the disk are failing.
  absl::Status CheckWritable() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::optional<PutResult>> RepeatedLocked(const RequestId& request) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Completes a Put whose `count` items or rows have been stored: updates `info_.added`, journals
  // `record`, remembers `request` and wakes the waiting callers.
  PutResult NoteAdded(const RequestId& request, uint64_t count, PutRecord record)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t next_id() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return first_id_ + info_.added; }

  const uint64_t first_id_;
  TableMemory& memory_;
  mutable absl::Mutex mutex_;
  Journal* journal_ ABSL_GUARDED_BY(mutex_);
  TableInfo info_ ABSL_GUARDED_BY(mutex_);
  TableMemory::Charge charge_ ABSL_GUARDED_BY(mutex_);
  // This is apart from `info_`, because samples are drawn side by side under a shared lock.
  mutable std::atomic<uint64_t> sampled_ = 0;

 private:
  TableInfo InfoLocked() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Erases from the journal the receipts that `receipts_` has dropped, given their serial numbers.
  void ForgetReceipts(const std::vector<uint64_t>& serials) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const TableSettings settings_;
  Signal changed_;
  Signal deletion_;
  // The recent Puts, for recognizing retries.
  Journal::Receipts receipts_ ABSL_GUARDED_BY(mutex_);
  // The counts as they were restored at startup.
  TableInfo restored_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_receipt_ ABSL_GUARDED_BY(mutex_) = 0;
  bool deleted_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire::server
