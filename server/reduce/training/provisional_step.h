// The step of a round whose contributions are provisional (see StepHeader.provisional). It runs
// while the workers are still computing their gradients, and is undone unless all confirm them.
#pragma once

#include <string_view>
#include <vector>

#include "server/reduce/training/step_method.h"
#include "server/runtime/async_mutex.h"

namespace gradwire::server {

// Returns the error for a provisional contribution that has not counted.
absl::Status Withdrawn(std::string_view why);

// Sends the reply in the order of the uploads, and keeps a copy of the optimizer's state.
class ProvisionalStep final : public StepMethod {
 public:
  // The caller holds `state_mutex`.
  ProvisionalStep(Environment& environment, Round& round, AsyncMutex& state_mutex)
      : environment_(environment), round_(round), state_mutex_(state_mutex) {}

  Task<absl::Status> Begin(Round::Work& work, const GetState& get_state) override;
  // Applies the pass as the uploads arrive, and waits for their confirmations. Fails with WITHDRAWN
  // if one will not come.
  Task<absl::Status> Apply(const PreparedStep& step, const AnswerEarly& answer_early) override;
  const TensorList* saved_state() const override { return &saved_state_; }
  void OnPublished() override { reply_.bundle->Finish(); }

 private:
  // Makes the reply: the tensors of `usual`, with those at `places` in that order.
  absl::Status MakeReply(const BundleView& usual, const std::vector<uint32_t>& places);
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
