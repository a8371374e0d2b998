// What a Trainer does so that the reply to a step is small: it publishes few changes, and sends
// them as deltas.
#pragma once

#include "server/reduce/training/step_method.h"
#include "server/runtime/bundle_view.h"

namespace gradwire::server {

// A step that sets most changes of the parameters back before anyone reads them. Written tensors
// keep all their changes, because workers get them whole.
class SparseStep final : public StepMethod {
 public:
  Task<absl::Status> Apply(const PreparedStep& step, const AnswerEarly& answer_early) override;
};

// Returns `whole` with the deltas that DeltaLog::Since has found for the same version. Buffers and
// written tensors stay whole, because workers no longer hold what their deltas start from.
BundleView WithDeltas(BundleView whole, const Bundle& deltas);

}  // namespace gradwire::server
