#include "server/reduce/training/unheeded_rates.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace gradwire::server {
namespace {

double RateOf(const ParameterGroup& group) { return group.learning_rate.value_or(0); }

// Two schedulers that reach one position in different ways may round differently.
bool HaveOneRate(const ParameterGroup& sent, const ParameterGroup& in_force) {
  return !sent.learning_rate ||
         std::abs(RateOf(sent) - RateOf(in_force)) <= 1e-6 * RateOf(in_force);
}

}  // namespace

void ExplainUnheededRates(Round& round, const std::vector<ParameterGroup>& in_force,
                          const Contribution* chosen) {
  for (Round::Seat& seat : round.seats()) {
    const Contribution& own = seat.contribution;
    const bool is_limited = !own.unheeded_groups.empty();
    // Rates may rightly differ between versions, and until a new worker has taken up the schedule.
    const bool should_agree =
        chosen != nullptr && own.staleness == chosen->staleness && own.seniority != 1;
    if (!is_limited && !should_agree) continue;
    const std::vector<ParameterGroup>& sent = is_limited ? own.unheeded_groups : own.groups;
    const auto [theirs, ours] = std::ranges::mismatch(sent, in_force, HaveOneRate);
    if (theirs == sent.end() || ours == in_force.end()) continue;
    for (Caller& caller : seat.callers) {
      if (caller.disposition.outcome != Outcome::kApplied) continue;
      caller.disposition.reason = absl::StrCat(
          "the learning rate is ", RateOf(*ours), ", not this worker's ", RateOf(*theirs),
          is_limited ? ", because its token is limited to contributing: a schedule must run on a "
                       "worker that has a read-write token"
                     : ", because other workers sent another: give all workers the same rate");
    }
  }
}

}  // namespace gradwire::server
