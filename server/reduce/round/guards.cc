#include "server/reduce/round/guards.h"

#include <algorithm>
#include <cmath>

#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

absl::Status CheckBound(std::string_view name, double bound) {
  if (std::isfinite(bound) && bound >= 0) return absl::OkStatus();
  return Error(Reason::kInvalidRequest, name, " is ", bound,
               ": give a finite number above 0, or leave it unset for no bound");
}

}  // namespace

uint32_t TrimOf(Combine combine, uint32_t voters) {
  if (voters < kFewestToOutvote) return 0;
  return combine == Combine::kMedian ? (voters - 1) / 2 : std::max(voters / 5, 1U);
}

double NormBoundOn(std::string_view name, double max_norm) {
  return max_norm / std::sqrt(ShardOf(name).count);
}

absl::Status CheckGuards(const RoundPolicy& policy) {
  const std::string_view combine = NameOf(policy.combine);
  if (combine.empty()) {
    return Error(Reason::kInvalidRequest,
                 "this server does not know the round's combine: use mean, median or trimmed_mean");
  }
  GW_RETURN_IF_ERROR(CheckBound("max_norm", policy.max_norm));
  GW_RETURN_IF_ERROR(CheckBound("max_weight", policy.max_weight));
  if (policy.max_norm > 0 && policy.overlap) {
    return Error(Reason::kInvalidRequest,
                 "max_norm needs the whole contribution before any of it is combined, and overlap "
                 "does not wait for that: leave one out");
  }
  if (!IsRobust(policy)) return absl::OkStatus();
  if (policy.overlap) {
    return Error(Reason::kInvalidRequest, "a ", combine,
                 " needs every worker's vote on every element, and overlap goes on without an "
                 "upload that is cut short: leave one out");
  }
  if (policy.sum) {
    return Error(Reason::kInvalidRequest, "a ", combine,
                 " is not a sum: leave out sum, or bound the sum with max_norm and max_weight");
  }
  if (policy.size == 1) {
    return Error(Reason::kInvalidRequest, "a ", combine,
                 " of one contribution is that contribution: give the round three or more seats "
                 "(workers in Python), or use max_norm");
  }
  return absl::OkStatus();
}

absl::Status CheckGuardedStep(const RoundPolicy& policy, const Layout& sent, Reply reply) {
  if (!IsRobust(policy)) return absl::OkStatus();
  if (reply != Reply::kWait) {
    return Error(Reason::kInvalidRequest, "a ", NameOf(policy.combine),
                 " gives each worker one vote, and one that does not wait could fill every seat: "
                 "leave `reply` unset, or use max_norm");
  }
  if (!sent.has_sparse()) return absl::OkStatus();
  return Error(Reason::kInvalidRequest, "a ", NameOf(policy.combine),
               " of sparse tensors would be zero wherever most workers sent nothing: send them "
               "dense and without topk, or use max_norm");
}

std::string FormatCombine(const RoundPolicy& policy) {
  std::string text(policy.sum ? "sum" : NameOf(policy.combine));
  if (policy.max_norm > 0) absl::StrAppend(&text, ", max_norm ", policy.max_norm);
  if (policy.max_weight > 0) absl::StrAppend(&text, ", max_weight ", policy.max_weight);
  return text;
}

}  // namespace gradwire::server
