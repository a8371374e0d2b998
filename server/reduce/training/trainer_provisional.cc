// Trainer's rules for provisional rounds. Whenever anything is unusual, such a round is withdrawn,
// and its workers send ordinary contributions, to which the usual rules apply.
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/training/provisional_step.h"
#include "server/reduce/training/trainer.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {

absl::Status Trainer::MakeWayFor(const Contribution& contribution, const Caller& caller) {
  const Contributor& who = contribution.who;
  if (!contribution.provisional) {
    if (!round_ || !round_->provisional()) return absl::OkStatus();
    round_->Fail(Withdrawn(absl::StrCat(Quoted(who.worker), " has sent an ordinary one")));
    EndRound();
    return absl::OkStatus();
  }
  const SnapshotPtr current = model_->current();
  if (!current) return ModelNotFound(model_->name());
  if (round_ && !round_->provisional()) return Withdrawn("the round has ordinary ones");
  if (round_ && round_->HasSeatOf(who.worker)) return Withdrawn("its worker has a seat already");
  if (!caller.base || !current->Is(*caller.base))
    return Withdrawn("its `base` is not the current version");
  if (const auto counted = counted_.Find(who); !counted.ok() || *counted != nullptr)
    return Withdrawn("its request is not new");
  if (const std::optional<Disposition> refusal = ReasonNotToCount(contribution, caller, *current))
    return Withdrawn(refusal->reason);
  return absl::OkStatus();
}

bool Trainer::WithdrawIfStuck(Verdict verdict) {
  const bool timed_out = verdict == Verdict::kExpired || verdict == Verdict::kTimedOutWithEnough;
  if (timed_out && round_->CountWhole() < round_->seats().size()) {
    round_->Fail(Withdrawn("a worker did not confirm within the round's timeout"));
  } else if (verdict == Verdict::kStayOpen && environment_.memory.waiting() != Claimant::kNobody) {
    round_->Fail(Withdrawn("the server needed its memory"));
  } else {
    return false;
  }
  EndRound();
  return true;
}

Task<absl::Status> Trainer::CloseProvisionalRound() {
  const std::vector<ParameterGroup> settings = plan_->training.groups;
  ProvisionalStep step(environment_, *round_, model_->state_mutex());
  const absl::Status status = co_await StepRound(step);
  if (status.ok()) co_return status;
  // The earlier settings need no more memory than is reserved.
  AdoptStepSettings(settings).IgnoreError();
  if (ReasonOf(status) != Reason::kWithdrawn) co_return status;
  spdlog::debug("model {}: {}", model_->name(), status.message());
  round_->Fail(status);
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
