// Defines Journal, the interface through which durable tables write their changes to disk.
// server/storage implements it on RocksDB.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradwire/table.h"
#include "server/runtime/future.h"
#include "server/runtime/request_log.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// The data that one Put added to a table.
struct PutRecord {
  // For a queue, the item's id. For a replay, the number of rows that were added before these.
  uint64_t key = 0;
  Bundle tensors;
  // For a queue only.
  ItemInfo item;
  // For a prioritized replay only: each row's mass, which is its priority^alpha.
  std::vector<double> masses;
  // For a queue's item that is being restored: the bundles that stages have added, in order.
  std::vector<Bundle> additions;
};

// Records the changes to all durable tables. The methods only enqueue a change and never wait for
// the disk, so they may be called with a table's lock held. Changes reach the disk in order, and
// each is atomic.
class Journal {
 public:
  // A new mass (priority^alpha) for one row of a replay.
  struct Mass {
    // The row's index in the replay's ring buffer.
    uint64_t slot;
    // The number of rows that were added before this one.
    uint64_t row;
    double mass;
  };
  // A bundle of fields that a stage has added to a queue's item.
  struct Addition {
    uint64_t id;
    // The number of bundles that were added to the item before this one.
    uint64_t number;
    Bundle tensors;
  };
  // Names a PutRecord to erase, and gives the bytes of its tensors and of each addition's.
  struct Erasure {
    uint64_t key;
    uint64_t size_bytes;
    std::vector<uint64_t> addition_bytes;
  };
  // A table's counts of the items that have left it. Those that are not counted here were dropped
  // to make room.
  struct Departures {
    uint64_t removed = 0;
    uint64_t stale = 0;
    uint64_t expired = 0;
  };
  // What a table remembers of a Put, so that it can answer a retry.
  struct Answer {
    // A serial number that is unique within the table. It is the receipt's key on disk.
    uint64_t serial;
    uint64_t first_id;
  };
  // A table's log of recent Puts. Each entry is called a receipt.
  using Receipts = RequestLog<Answer>;

  virtual ~Journal() = default;

  virtual void Create(const std::string& table, const TableSettings& settings,
                      uint64_t first_id) = 0;
  // Records a Put and its receipt. `added` is the table's count of added items or rows afterwards.
  virtual void Append(const std::string& table, PutRecord record, Receipts::Entry receipt,
                      uint64_t added) = 0;
  // Deletes the receipt with this serial number, and stores the request log's `horizon`.
  virtual void ForgetReceipt(const std::string& table, uint64_t serial, uint64_t horizon) = 0;
  // Records the fields that a stage has added to an item, or to the items of a group.
  virtual void AddFields(const std::string& table, std::vector<Addition> additions) = 0;
  // Records whether a queue's item is set aside, which keeps it out of ordinary drains. A group
  // goes by the id of its first item.
  virtual void MarkAside(const std::string& table, uint64_t id, bool aside) = 0;
  // Deletes PutRecords, such as those of a group. `departures` has the table's counts afterwards.
  virtual void Erase(const std::string& table, std::vector<Erasure> records,
                     Departures departures) = 0;
  virtual void SetMasses(const std::string& table, std::vector<Mass> masses) = 0;
  // Deletes a table and all its records.
  virtual void Drop(const std::string& table) = 0;

  // Returns an error while writes to the disk are failing. The journal retries the queued changes
  // until they succeed.
  virtual absl::Status status() const = 0;
  // Returns a future that is set once all changes so far are on disk, or writing them has failed.
  virtual Future<absl::Status> Flush() = 0;
};

}  // namespace gradwire::server
