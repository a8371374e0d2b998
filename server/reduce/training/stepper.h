// Runs the optimizer's step for a Trainer, and reserves the memory that the step needs.
#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "server/reduce/environment.h"
#include "server/reduce/round/round.h"
#include "server/reduce/training/changes.h"
#include "server/reduce/training/plan.h"
#include "server/reduce/training/step_method.h"
#include "server/weights/model.h"

namespace gradwire::server {

// Turns a model's closed rounds into new versions. It owns the optimizer, and the memory floors
// (guaranteed minimums) that ensure that a round can finish. The model's state mutex guards it.
class Stepper {
 public:
  // The bytes that one round needs, in addition to the versions that the model keeps.
  struct Needs {
    // Optimizer state, and the running sums of a round that is folded.
    uint64_t state = 0;
    // One contribution, or all those of a guarded round.
    uint64_t staging = 0;
    // The tensors that change, in the next version.
    uint64_t version = 0;

    Needs Max(const Needs& other) const;
  };

  // The result of a step: either `next`, a version that is computed but not yet published, or
  // `skipped`, the reason why there is none.
  struct Result {
    SnapshotPtr next;
    std::string skipped;
  };

  Stepper(Environment& environment, Model& model, std::shared_ptr<Account> staging);

  Needs NeedsOf(const Plan& plan, const Snapshot& snapshot) const;
  // Reserves all of `needs`, or fails and keeps the previous reservation. `reserve_version` is
  // called to reserve Needs::version. The overload without it reserves that from the model.
  absl::Status Reserve(const Needs& needs, Model::Observer::Reserve reserve_version);
  absl::Status Reserve(const Needs& needs);
  // Reserves extra memory for the tensors that this contribution has written to outside the
  // optimizer. The extra memory lasts until the next call to Reserve.
  absl::Status ReserveForWrites(const Plan& plan, const Contribution& contribution);
  // Reserves the memory in which the rows of sparse gradients are summed, from now on.
  absl::Status ReserveForRows(const Plan& plan);
  const Needs& reserved() const { return reserved_; }

  // Records that the tensors in `pushed` have new values, which the optimizer must reload.
  void NotePush(const Layout& pushed, const Snapshot& next);
  // Makes the next Prepare run again, because a new plan may need different optimizer state.
  void NoteNewPlan() { prepared_ = false; }
  // Allocates optimizer state for `plan`, unless it is up to date. Call this method and the next
  // three on the executor.
  absl::Status Prepare(const Plan& plan);
  absl::StatusOr<TensorList> State(const Plan& plan);
  absl::Status CheckState(const Plan& plan, const Snapshot& weights,
                          const TensorList& tensors) const;
  absl::Status SetState(const Plan& plan, const TensorList& tensors);

  // Computes the version that follows a closed round. Await it on the executor.
  Task<absl::StatusOr<Result>> Step(const Plan& plan, Round& round, RoundRecord& record,
                                    const Schedule* schedule, Changes& changes, StepMethod& method,
                                    const StepMethod::AnswerEarly& answer_early);

 private:
  std::vector<Parameter> ParametersOf(const Plan& plan, const Snapshot& snapshot) const;

  Environment& environment_;
  Model& model_;
  const std::shared_ptr<Account> state_;
  const std::shared_ptr<Account> staging_;
  const std::unique_ptr<Optimizer> optimizer_;
  Needs reserved_;
  // Holds an error after a step has failed partway, leaving the optimizer's state a mix of two
  // steps. SetState clears it.
  absl::Status partial_step_error_;
  bool sums_rows_ = false;
  bool prepared_ = false;
  // The next Prepare reloads every parameter if this is true, and otherwise the ones in `pushed_`.
  bool reload_all_ = false;
  absl::flat_hash_set<std::string> pushed_;
  // The tensors whose writes `reserved_` has room for.
  absl::flat_hash_set<uint32_t> writable_;
};

}  // namespace gradwire::server
