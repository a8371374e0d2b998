// The error feedback state for INT8 and top-k. An Optimizer has one, and so does each all-reduce
// group. Outgoing updates it as it encodes tensors.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/training.h"

namespace gradwire::internal {

// Stores each tensor's residual: what its last compression left out, which is added to
// its next values. Thread-safe.
class Residuals {
 public:
  using Values = std::shared_ptr<std::vector<float>>;

  // Returns the residual of tensor `name` for exclusive use until the pointer is released, or null
  // if another call is using it. A residual that is new or has changed size is all zeros.
  Values Borrow(const std::string& name, uint64_t elements) {
    absl::MutexLock lock(mutex_);
    std::shared_ptr<Entry>& entry = by_name_[name];
    if (!entry) entry = std::make_shared<Entry>();
    if (entry->borrowed.exchange(true)) return nullptr;
    if (entry->values.size() != elements) entry->values.assign(elements, 0);
    return {&entry->values, [entry](auto* /*values*/) { entry->borrowed = false; }};
  }

  // Removes the residual of tensor `name`, which nobody may be encoding with, and returns it. It is
  // empty if there is none.
  std::vector<float> Take(const std::string& name) {
    absl::MutexLock lock(mutex_);
    const auto found = by_name_.extract(name);
    return found ? std::move(found.mapped()->values) : std::vector<float>();
  }

  // Records a contribution's outcome, or nullopt if its call failed. If it was not counted in full,
  // all residuals are dropped, so that its rounding error does not count in a later round.
  void Note(std::optional<Outcome> outcome) {
    absl::MutexLock lock(mutex_);
    if (outcome != Outcome::kApplied && outcome != Outcome::kAccepted) by_name_.clear();
  }

  // Replaces these residuals with a copy of `other`'s, which nobody may be encoding with.
  void CopyFrom(Residuals& other) {
    Entries copy;
    {
      absl::MutexLock lock(other.mutex_);
      for (const auto& [name, entry] : other.by_name_)
        (copy[name] = std::make_shared<Entry>())->values = entry->values;
    }
    absl::MutexLock lock(mutex_);
    by_name_ = std::move(copy);
  }

  // Drops the residuals if anything but steps has changed the model since the last call. They
  // belong to the weights that a push, a restore or a rollback has replaced.
  void Follow(const ModelInfo& model) {
    const Version lineage{model.version.number - model.steps, model.version.epoch};
    absl::MutexLock lock(mutex_);
    if (std::exchange(lineage_, lineage) != lineage) by_name_.clear();
  }

 private:
  struct Entry {
    std::vector<float> values;
    std::atomic<bool> borrowed = false;
  };

  using Entries = absl::flat_hash_map<std::string, std::shared_ptr<Entry>>;

  absl::Mutex mutex_;
  Version lineage_ ABSL_GUARDED_BY(mutex_);
  Entries by_name_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::internal
