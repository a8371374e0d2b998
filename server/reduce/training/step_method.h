// The ways in which a Stepper can apply a step. They differ in what the next version holds, and in
// how soon the round's callers may start to read it.
#pragma once

#include <functional>
#include <vector>

#include "server/reduce/round/round.h"
#include "server/reduce/training/changes.h"
#include "server/reduce/training/plan.h"
#include "server/weights/snapshot.h"

namespace gradwire::server {

// A step whose pass is ready to be applied. The workers' writes are in `next` already.
struct PreparedStep {
  Environment& environment;
  const Plan& plan;
  Round& round;
  RoundRecord& record;
  Changes& changes;
  Pass& pass;
  double gradient_scale;
  // The place of each of the pass's reductions.
  const std::vector<uint32_t>& reduced;
  // The places of the workers' writes, in ascending order.
  const std::vector<uint32_t>& written;
  const SnapshotPtr& current;
  const SnapshotPtr& next;
};

// One of those ways, for one step. Call its methods on the executor, in the order given here.
class StepMethod {
 public:
  // Answers the callers with a version that is still being computed, so that sending it overlaps
  // the arithmetic. They get `tensors` in place of their usual reply, unless that is null.
  using AnswerEarly = std::function<void(const SnapshotPtr& next, const BundleView* tensors)>;
  using GetState = std::function<absl::StatusOr<TensorList>()>;

  virtual ~StepMethod() = default;

  // May reorder `work` before the pass is made of it, and save the optimizer's state.
  virtual Task<absl::Status> Begin(Round::Work& /*work*/, const GetState& /*get_state*/) {
    co_return absl::OkStatus();
  }
  // Fills `step.next`.
  virtual Task<absl::Status> Apply(const PreparedStep& step, const AnswerEarly& answer_early) = 0;
  // Returns the optimizer's state to go back to if Apply has failed, or null if none was saved.
  virtual const TensorList* saved_state() const { return nullptr; }
  // Called once the next version is published.
  virtual void OnPublished() {}
};

// The ordinary step, which publishes every change and sends each slice as soon as it is finished.
class DenseStep final : public StepMethod {
 public:
  Task<absl::Status> Apply(const PreparedStep& step, const AnswerEarly& answer_early) override;
};

}  // namespace gradwire::server
