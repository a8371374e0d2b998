// Remembers which version of a model each reader holds. A reader is a client that pulls the model
// and does not train it, such as an actor or an evaluator.
#pragma once

#include <chrono>
#include <cstdint>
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
  explicit Readers(MemoryBudget& memory) : memory_(memory) {}

  // Records the end of a pull. If there is no room, the longest silent reader is forgotten.
  void Note(const ModelReader& reader);
  void Forget(const std::string& worker);
  // Returns the readers that have pulled in the last 10 minutes, in name order.
  std::vector<ModelReader> List(std::chrono::system_clock::time_point now) const;

 private:
  mutable absl::Mutex mutex_;
  absl::btree_map<std::string, ModelReader> readers_ ABSL_GUARDED_BY(mutex_);
  RecordMemory memory_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
