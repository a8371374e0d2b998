// The step of a round whose contributions are provisional (see StepHeader.provisional). It runs
// while the workers are still computing their gradients, and is undone unless all confirm them.
#pragma once

#include <string_view>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/runtime/async_mutex.h"

namespace gradwire::server {

// Returns the error for a provisional contribution that has not counted.
absl::Status Withdrawn(std::string_view why);

// Lives while Trainer closes one provisional round, and does for Stepper what differs from an
// ordinary step. Call Begin, MakeReply and Apply in that order, on the executor.
class ProvisionalStep {
 public:
  // The caller holds `state_mutex`.
  ProvisionalStep(Environment& environment, Round& round, AsyncMutex& state_mutex)
      : environment_(environment), round_(round), state_mutex_(state_mutex) {}

  // Puts `work` in the order of the uploads, and copies the optimizer's `state`.
  Task<absl::Status> Begin(Round::Work& work, TensorList state);
  // Makes the reply: the tensors of `usual`, with those at `places` in that order.
  absl::Status MakeReply(const BundleView& usual, const std::vector<uint32_t>& places);
  // Applies the pass as the uploads arrive, and waits for their confirmations. Fails with WITHDRAWN
  // if one will not come.
  Task<absl::Status> Apply(RoundRecord& record, Pass& pass, const std::vector<uint32_t>& places);

  // The optimizer's state from before the step.
  const TensorList& saved_state() const { return saved_state_; }
  // Advance its bundle to the end once the version is published.
  const BundleView& reply() const { return reply_; }

 private:
  // Fails if the round must be undone. `progress` rises whenever the round gets further.
  absl::Status Check(size_t progress);

  Environment& environment_;
  Round& round_;
  AsyncMutex& state_mutex_;
  TensorList saved_state_;
  BundleView reply_;
  // The place in the reply of each reduction's tensor.
  std::vector<uint32_t> outputs_;
  size_t progress_ = 0;
  Time progressed_at_ = environment_.now().steady;
};

}  // namespace gradwire::server
