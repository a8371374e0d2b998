#include "server/reduce/allreduce/group_steps.h"

#include <algorithm>

namespace gradwire::server {
namespace {

// The most steps for which a group counts as starting. It equals the number of results that
// KeptResults keeps for latecomers.
constexpr uint64_t kStartingSteps = 64;

}  // namespace

GroupSteps::Choice GroupSteps::Choose(const Request& request, const std::string& worker,
                                      const RoundPolicy& policy) const {
  if (request.is_version) return {request.step, false};
  // A round of size 1 matches no callers with each other, so the caller's step does not matter.
  if (request.step == 0 || policy.size == 1) return {current_, true};
  // An established caller keeps its own step. So does a retry whose first attempt may have been
  // counted before a restart, in a step that the other workers have already left.
  if (!request.joining || (request.is_retry && !saw_beginning_)) return {request.step, false};
  // A fixed-size group that has never been full is still missing one of its original workers. Treat
  // an unseen worker as that latecomer rather than as a new member.
  const bool is_late = policy.size > 0 && IsStarting() && !starters_.contains(worker);
  if (is_late && request.step < current_) return {request.step, false};
  return {std::max(request.step, current_), true};
}

void GroupSteps::NoteSeat(uint64_t step, const Request& request, const std::string& worker) {
  if (!has_had_caller_) saw_beginning_ = request.joining && !request.is_retry;
  // A caller that is at a step unknown to this process was in the group before a restart.
  if (!request.joining && step > current_ && current_ == 1) saw_beginning_ = false;
  has_had_caller_ = true;
  current_ = std::max(current_, step);
  if (IsStarting()) starters_.insert(worker);
}

void GroupSteps::NoteClosed(uint64_t step, bool was_full) {
  current_ = std::max(current_, step + 1);
  has_been_full_ |= was_full;
  if (!IsStarting()) starters_.clear();
}

bool GroupSteps::IsStarting() const {
  return saw_beginning_ && !has_been_full_ && current_ <= kStartingSteps;
}

}  // namespace gradwire::server
