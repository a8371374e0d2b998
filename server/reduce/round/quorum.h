// Decides whether a round closes, as a pure function of its policy, its state and its age. Also
// validates and compares round policies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "gradwire/training.h"

namespace gradwire::server {

// The state of an open round, as far as Decide needs it.
struct Attendance {
  // The number of contributions in the round.
  size_t filled = 0;
  // The number of members that the round expects and that have not contributed.
  size_t awaited = 0;
  bool has_members = false;
  // True if some caller is blocked on the result.
  bool watched = false;
  // The time since the first complete contribution or, with overlap, since its header.
  Seconds age{};
  // The number of seats that evicted workers have left, and that nobody has taken since.
  size_t vacant = 0;
};

// What should happen to a round. kExpired means that it timed out with too few contributions.
enum class Verdict : uint8_t { kStayOpen, kFull, kEveryMemberIn, kTimedOutWithEnough, kExpired };

constexpr bool Closes(Verdict verdict) {
  return verdict != Verdict::kStayOpen && verdict != Verdict::kExpired;
}

// Returns the fewest contributions with which a round may close: `min_size`, or its default.
size_t FewestSeats(const RoundPolicy& policy);

// Returns the number of workers that the policy counts on: `size`, or for elastic rounds the
// fewest.
size_t PlannedSeats(const RoundPolicy& policy);

Verdict Decide(const RoundPolicy& policy, const Attendance& attendance);

absl::Status CheckPolicy(const RoundPolicy& policy);
// Returns true if the policies are equal once defaults are filled in.
bool SamePolicy(const RoundPolicy& a, const RoundPolicy& b);
std::string FormatPolicy(const RoundPolicy& policy);

}  // namespace gradwire::server
