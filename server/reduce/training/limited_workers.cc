#include "server/reduce/training/limited_workers.h"

#include <algorithm>
#include <utility>

#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {

absl::Status LimitContribution(Contribution& contribution) {
  for (const Layout::Entry& entry : *contribution.sent.layout) {
    if (!IsWrite(entry.spec, *contribution.result_layout)) continue;
    return Error(Reason::kOutOfScope,
                 "the token is limited to contributing, and this step sets weights, as ",
                 Quoted(entry.spec.name),
                 ": leave the weights as the server sent them, or use a read-write token");
  }
  contribution.unheeded_groups = std::exchange(contribution.groups, {});
  return absl::OkStatus();
}

void ExplainUnheededRates(Round& round, const std::vector<ParameterGroup>& in_force) {
  for (Round::Seat& seat : round.seats()) {
    const std::vector<ParameterGroup>& sent = seat.contribution.unheeded_groups;
    const auto [theirs, ours] = std::ranges::mismatch(
        sent, in_force, {}, &ParameterGroup::learning_rate, &ParameterGroup::learning_rate);
    if (theirs == sent.end() || ours == in_force.end()) continue;
    for (Caller& caller : seat.callers) {
      if (caller.disposition.outcome != Outcome::kApplied) continue;
      caller.disposition.reason =
          absl::StrCat("the learning rate is ", ours->learning_rate.value_or(0),
                       ", not this worker's ", theirs->learning_rate.value_or(0),
                       ", because its token is limited to contributing: a schedule must run on a "
                       "worker that has a read-write token");
    }
  }
}

}  // namespace gradwire::server
