// Chooses the optimizer settings and the schedule that a guarded round adopts. Seniority does that
// for other rounds, but any worker can claim to be the most senior.
#pragma once

#include "server/reduce/round/round.h"

namespace gradwire::server {

// Returns true if the closed round is guarded, and has enough workers to outvote one.
bool VotesOnSettings(const Round& round);

// Returns the contribution whose `groups` most workers sent, or null if there is none to trust. One
// is trusted if none of its numbers is above all other workers', or below them all.
const Contribution* VoteOnGroups(const Round& round);

// Returns the median of each entry that most workers have in their schedules.
Schedule VoteOnSchedule(const Round& round);

}  // namespace gradwire::server
