// Remembers which version of a model each reader holds. A reader is a client that pulls the model
// and does not train it, such as an actor or an evaluator. A subscriber is a reader that fetches in
// the background, and says which version it uses meanwhile.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/activity.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// The readers that have pulled one model lately, in a bounded amount of memory. Thread-safe.
class Readers {
 public:
  using WallTime = std::chrono::system_clock::time_point;

  explicit Readers(MemoryBudget& memory) : memory_(memory) {}

  // Records the end of a pull. If there is no room, the longest silent reader is forgotten.
  void Note(const ModelReader& reader);
  // These record the start and the end of a subscriber's pull. It is listed with the version that
  // its latest open pull has named, because a pull that it has cancelled may arrive after the next
  // one.
  void BeginFetch(const ModelReader& subscriber);
  void EndFetch(const std::string& worker, uint64_t version, WallTime now);
  void Forget(const std::string& worker);

  bool Has(const std::string& worker) const;
  // Returns the subscribers, and the readers that have pulled in the last 10 minutes, in name
  // order.
  std::vector<ModelReader> List(WallTime now) const;
  // Returns the number of the version that each subscriber holds.
  std::map<std::string, uint64_t> Subscribers(WallTime now) const;

 private:
  struct Entry {
    ModelReader reader;
    // The version that each of a subscriber's open pulls has named, and when its last pull ended.
    std::vector<uint64_t> fetches;
    WallTime fetched_at;

    bool IsSubscribed(WallTime now) const;
  };

  void Trim() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  absl::btree_map<std::string, Entry> readers_ ABSL_GUARDED_BY(mutex_);
  RecordMemory memory_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
