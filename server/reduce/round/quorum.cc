#include "server/reduce/round/quorum.h"

#include <algorithm>

#include "common/base/limits.h"
#include "gradwire/error.h"
#include "server/reduce/round/guards.h"

namespace gradwire::server {

size_t FewestSeats(const RoundPolicy& policy) {
  if (policy.min_size > 0) return policy.min_size;
  if (policy.size > 0) return policy.size;
  return IsRobust(policy) ? kFewestToOutvote : 1;
}

size_t PlannedSeats(const RoundPolicy& policy) {
  return std::max<size_t>(policy.size, FewestSeats(policy));
}

Verdict Decide(const RoundPolicy& policy, const Attendance& attendance) {
  const bool elastic = policy.size == 0;
  if (attendance.filled >= (elastic ? kMaxWorkers : policy.size)) return Verdict::kFull;
  const bool all_who_remain =
      attendance.filled > 0 && attendance.filled + attendance.vacant >= PlannedSeats(policy);
  const bool enough = attendance.filled >= FewestSeats(policy) || all_who_remain;
  // A fixed round with no members cannot tell who is missing, so it waits for its size.
  if (enough && attendance.awaited == 0 && (elastic || attendance.has_members || all_who_remain)) {
    return Verdict::kEveryMemberIn;
  }
  if (attendance.age < policy.timeout) return Verdict::kStayOpen;
  if (enough) return Verdict::kTimedOutWithEnough;
  return attendance.watched ? Verdict::kExpired : Verdict::kStayOpen;
}

absl::Status CheckPolicy(const RoundPolicy& policy) {
  if (std::max(policy.size, policy.min_size) > kMaxWorkers) {
    return Error(Reason::kLimitExceeded, "a round has at most ", kMaxWorkers,
                 " seats: lower its size and min_size (workers and min_workers in Python)");
  }
  if (policy.size > 0 && policy.min_size > policy.size) {
    return Error(Reason::kInvalidRequest, "the round's min_size, ", policy.min_size,
                 ", is above its size, ", policy.size,
                 ": lower it (they are min_workers and workers in Python)");
  }
  if (policy.timeout <= Seconds::zero()) {
    return Error(Reason::kInvalidRequest,
                 "the round's timeout must be above 0: leave it unset for 10 minutes");
  }
  return CheckGuards(policy);
}

bool SamePolicy(const RoundPolicy& a, const RoundPolicy& b) {
  return a.size == b.size && FewestSeats(a) == FewestSeats(b) && a.timeout == b.timeout &&
         a.sum == b.sum && a.overlap == b.overlap && a.combine == b.combine &&
         a.max_norm == b.max_norm && a.max_weight == b.max_weight;
}

std::string FormatPolicy(const RoundPolicy& policy) {
  return absl::StrCat("size ", policy.size, ", min_size ", FewestSeats(policy), ", timeout ",
                      policy.timeout.count(), " s, ", FormatCombine(policy),
                      policy.overlap ? ", overlap" : "");
}

}  // namespace gradwire::server
