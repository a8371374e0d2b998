// The registry through which the rest of the server finds the Trainer of a model, or the Group that
// runs all-reduce rounds under a name.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/reduce/allreduce/group.h"
#include "server/reduce/training/trainer.h"
#include "server/weights/model_store.h"

namespace gradwire::server {

// Holds the server's trainers and groups, and creates each on first use. Thread-safe.
class Reducers {
 public:
  // The largest number of groups, and of tensors in one all-reduce round.
  struct Limits {
    size_t groups;
    size_t tensors;
  };

  Reducers(Environment& environment, Limits limits);

  std::shared_ptr<Trainer> TrainerOf(const std::shared_ptr<Model>& model);
  // Returns the model's roster (its list of members). The model need not exist yet, because workers
  // join before the first of them has pushed it.
  absl::StatusOr<std::shared_ptr<Roster>> RosterOfModel(const std::string& name);
  // Fails with EVICTED if the worker has been evicted from the model.
  absl::Status CheckNotEvicted(const std::string& model, const std::string& worker) const;
  // Returns the named group, creating it if necessary. The group counts as in use while the
  // returned pointer lives. At the limit on groups, the least recently used idle group is evicted.
  absl::StatusOr<std::shared_ptr<Group>> FindGroup(const std::string& name);
  // Returns the named group, or null. This neither creates a group nor counts as a use of it.
  std::shared_ptr<Group> PeekGroup(const std::string& name) const;
  std::vector<std::shared_ptr<Group>> groups() const;

  // Has every open round check whether it should close. Call this often, because timeouts take
  // effect through it.
  void Review();

 private:
  struct GroupEntry {
    std::shared_ptr<Group> group;
    uint64_t last_use = 0;
  };

  std::shared_ptr<Roster> RosterOf(const std::string& model) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Environment& environment_;
  const Limits limits_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<const Model*, std::shared_ptr<Trainer>> trainers_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::weak_ptr<Roster>> rosters_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, GroupEntry> groups_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire::server
