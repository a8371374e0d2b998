#include "server/reduce/training/step_method.h"

#include "server/reduce/round/overlap.h"

namespace gradwire::server {

Task<absl::Status> DenseStep::Apply(const PreparedStep& step, const AnswerEarly& answer_early) {
  answer_early(step.next, nullptr);
  return ApplyRound(step.environment, step.round, step.record, step.pass, step.gradient_scale,
                    step.reduced, *step.next->bundle);
}

}  // namespace gradwire::server
