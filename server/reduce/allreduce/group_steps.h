// Numbers a Group's untagged all-reduce rounds, so that each worker's call meets the other workers'
// calls of the same step, even after late starts and server restarts.
#pragma once

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "gradwire/training.h"

namespace gradwire::server {

// Decides which step an untagged call belongs to. The group's state mutex guards it.
class GroupSteps {
 public:
  // What a caller says about its own position. `step` is 0 for whichever round is open, and
  // `joining` means that the caller has had no result from this group yet.
  struct Request {
    uint64_t step = 0;
    bool joining = false;
    bool is_retry = false;
    // True if the step is a model's version number, which means the same to every caller.
    bool is_version = false;
  };

  struct Choice {
    uint64_t step;
    // True if the caller has no established step of its own, and adopts the group's.
    bool follows;
  };

  Choice Choose(const Request& request, const std::string& worker, const RoundPolicy& policy) const;

  // Returns the group's current step. Every earlier step has closed, or has been abandoned by a
  // caller that moved on.
  uint64_t current() const { return current_; }
  // Records that `worker` has contributed to the round of `step`.
  void NoteSeat(uint64_t step, const Request& request, const std::string& worker);
  // Records that the round of `step` has closed. `was_full` means that no worker was missing.
  void NoteClosed(uint64_t step, bool was_full);

 private:
  uint64_t current_ = 1;
  bool has_had_caller_ = false;
  // True if this process saw the group's first call, so that an unknown retry cannot have been
  // counted before a restart.
  bool saw_beginning_ = false;
  bool has_been_full_ = false;
  // The workers that have contributed so far. It is kept only while IsStarting is true.
  absl::flat_hash_set<std::string> starters_;

  // Returns true during a new group's first steps, until one of its rounds has been full.
  bool IsStarting() const;
};

}  // namespace gradwire::server
