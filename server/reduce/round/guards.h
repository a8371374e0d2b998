// The settings that limit what one worker can do to a round: `combine`, `max_norm` and
// `max_weight`. docs/bad-workers.md describes them.
//
// A round is robust if it takes a median or a trimmed mean. It is guarded if it is robust or bounds
// norms. A guarded round also decides by vote whatever else a worker sends, and so needs every
// contribution until it closes.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "common/tensor/layout.h"
#include "gradwire/training.h"

namespace gradwire::server {

// It takes this many voters to outvote one.
inline constexpr uint32_t kFewestToOutvote = 3;

inline bool IsRobust(const RoundPolicy& policy) { return policy.combine != Combine::kMean; }
inline bool IsGuarded(const RoundPolicy& policy) { return IsRobust(policy) || policy.max_norm > 0; }

// Returns how many of the lowest values of an element are dropped, and how many of the highest.
uint32_t TrimOf(Combine combine, uint32_t voters);

// Returns the part of `max_norm` that one server may allow, given its name for the model or the
// group. If every shard's part of a contribution is within that, the whole is within `max_norm`.
double NormBoundOn(std::string_view name, double max_norm);

// Fails if one of the settings is out of range, or cannot work with the rest of the policy.
absl::Status CheckGuards(const RoundPolicy& policy);
// Fails if the policy cannot take these tensors, or a caller that asks for this reply.
absl::Status CheckGuardedStep(const RoundPolicy& policy, const Layout& sent,
                              Reply reply = Reply::kWait);

// Returns text such as "median, max_norm 2".
std::string FormatCombine(const RoundPolicy& policy);

}  // namespace gradwire::server
