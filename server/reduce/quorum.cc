#include "server/reduce/quorum.h"

#include <algorithm>

#include "common/base/limits.h"

namespace gradwire::server {

size_t FewestSeats(const RoundPolicy& policy) {
  return policy.min_size > 0 ? policy.min_size : std::max<size_t>(policy.size, 1);
}

Verdict Decide(const RoundPolicy& policy, const Attendance& attendance) {
  const bool elastic = policy.size == 0;
  if (attendance.filled >= (elastic ? kMaxWorkers : policy.size)) return Verdict::kFull;
  const bool enough = attendance.filled >= FewestSeats(policy);
  // A fixed round with no members cannot tell who is missing, so it waits for its size.
  if (enough && attendance.awaited == 0 && (elastic || attendance.has_members)) {
    return Verdict::kEveryMemberIn;
  }
  if (attendance.age < policy.timeout) return Verdict::kStayOpen;
  if (enough) return Verdict::kTimedOutWithEnough;
  return attendance.watched ? Verdict::kExpired : Verdict::kStayOpen;
}

}  // namespace gradwire::server
