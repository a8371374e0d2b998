// The arithmetic of a closed round whose contributions may still be coming in.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/reduce/round.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// As ApplyInto, but each slice waits until every seat has delivered it or never will. Those who are
// left out of some get that as their fate, and are named in `record`.
Task<absl::Status> ApplyAsDelivered(Environment& environment, Round& round, RoundRecord& record,
                                    Pass& pass, const std::vector<uint32_t>& places,
                                    SharedBundle& output);

// Such a round holds its owner's turn for as long as its uploads take. Meanwhile this describes
// the owner, because that is when an operator wants to know whom it waits for. Thread-safe.
template <typename Status>
class Bulletin {
 public:
  // Null takes it down.
  void Post(std::function<Status()> describe) {
    absl::MutexLock lock(mutex_);
    describe_ = std::move(describe);
  }

  std::optional<Status> Read() const {
    absl::MutexLock lock(mutex_);
    return describe_ ? std::optional(describe_()) : std::nullopt;
  }

 private:
  mutable absl::Mutex mutex_;
  std::function<Status()> describe_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
