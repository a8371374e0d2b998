// Reads the fields that many requests have: how long they wait, and which attempt they are.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/wire/messages.h"
#include "gradwire/v1/tensor.pb.h"
#include "server/runtime/moment.h"
#include "server/runtime/request_log.h"

namespace gradwire::server {

// Returns the time that is `wait` from now.
inline Time DeadlineOf(const google::protobuf::Duration& wait) {
  return After(Clock::now(), wire::FromProto(wait));
}

// Validates the fields that identify a request, and combines them into a RequestId.
absl::StatusOr<RequestId> RequestIdOf(const std::string& worker, const std::string& id,
                                      const v1::Attempt& attempt);

// Remembers the deletions and changes of settings that this process has carried out. Repeating one
// for a late retry would undo what other clients have done since. Thread-safe.
class AdminRequests {
 public:
  explicit AdminRequests(MemoryBudget& memory) : done_(kRemembered, memory) {}

  // Returns whether NoteDone was called for this request. Fails with TOO_OLD if the request may
  // have been forgotten.
  absl::StatusOr<bool> WasDone(const v1::Attempt& attempt) const;
  void NoteDone(const v1::Attempt& attempt);

 private:
  static constexpr size_t kRemembered = 4096;

  mutable absl::Mutex mutex_;
  RequestLog<bool> done_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
