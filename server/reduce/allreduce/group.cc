#include "server/reduce/allreduce/group.h"

#include <algorithm>
#include <functional>

#include "absl/cleanup/cleanup.h"
#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/round/overlap.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxOpenTags = 4096;

}  // namespace

Group::Group(Environment& environment, std::string name, size_t max_tensors)
    : Group(environment, std::move(name), max_tensors,
            {std::make_shared<Roster>(environment.memory, environment.now),
             std::make_shared<History>(environment.memory, kMiB)}) {}

Group::Group(Environment& environment, std::string name, size_t max_tensors, Owner owner)
    : environment_(environment),
      name_(std::move(name)),
      max_tensors_(max_tensors),
      roster_(std::move(owner.roster)),
      history_(std::move(owner.history)),
      agree_(std::move(owner.agree)),
      state_mutex_(environment.executor) {}

absl::StatusOr<Admission> Group::Admit(Order order, Contribution contribution, Caller caller) {
  GW_RETURN_IF_ERROR(CheckContributor(contribution.who));
  GW_RETURN_IF_ERROR(CheckLabel("the tag", order.tag));
  GW_RETURN_IF_ERROR(CheckNumber("after_round", order.after_round));
  GW_RETURN_IF_ERROR(CheckNumber("step", order.request.step));
  GW_RETURN_IF_ERROR(CheckPolicy(order.policy));
  kept_.NoteAtStep(contribution.who.worker, order.request.step);
  Admission admission{std::move(contribution), &environment_.memory.general()};
  if (IsGuarded(order.policy)) admission.account = guarded_.get();
  admission.needs_own_copy = order.policy.max_norm > 0;
  if (order.policy.overlap)
    admission.overlap = {environment_.aggregator.slice_elements(), environment_.now().steady};
  admission.accept_specs = [policy = order.policy,
                            limit = environment_.memory.limit()](const Admission& terms) {
    return BytesToReserve(policy, terms.contribution, limit);
  };
  admission.seat = [self = Use(), order = std::move(order),
                    caller = std::move(caller)](Contribution staged) {
    self->LockAndContribute(self, order, std::move(staged), caller);
  };
  return admission;
}

Future<absl::StatusOr<GroupStatus>> Group::Describe() {
  Future<absl::StatusOr<GroupStatus>> future;
  if (!status_cache_.Ask(future.promise())) LockAndDescribe(shared_from_this());
  return future;
}

void Group::Review() {
  if (!idle_) driver_.RequestReview(shared_from_this());
}

Detached Group::LockAndContribute(Self /*self*/, Order order, Contribution contribution,
                                  Caller caller) {
  Reservation room = contribution.reservation.Split(ResultBytes(*contribution.sent.layout));
  ++queued_;
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  --queued_;
  if (contribution.lost()) co_return;
  idle_ = false;
  closed_rounds_ = std::max(closed_rounds_, order.after_round);
  DropLost(&contribution.who);
  const absl::StatusOr<std::optional<Key>> key =
      TakeSeat(order, std::move(contribution), std::move(room), caller);
  has_open_round_ = !open_.empty();
  if (!key.ok()) co_return caller.promise.Set(key.status());
  if (const std::optional<Key>& seated = *key) (co_await Advance(*seated)).IgnoreError();
}

Detached Group::LockAndDescribe(Self /*self*/) {
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  GroupStatus status = StatusLocked();
  const Time now = environment_.now().steady;
  for (const auto& [key, open] : open_) {
    OpenRound round = open.round->Describe(now);
    round.tag = key.tag;
    if (!status.oldest_open_round || round.age > status.oldest_open_round->age) {
      status.oldest_open_round = std::move(round);
    }
  }
  status_cache_.Answer(std::move(status));
}

GroupStatus Group::StatusLocked() const {
  return {name_, NamesOf(*roster_->members()), closed_rounds_, static_cast<uint32_t>(open_.size())};
}

Detached Group::LockAndFail(Self /*self*/, absl::Status status) {
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  for (const auto& [key, open] : open_) open.round->Fail(status);
  open_.clear();
  has_open_round_ = false;
}

Detached Group::LockAndSkip(Self /*self*/, uint64_t step) {
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  steps_.NoteClosed(step - 1, /*was_full=*/false);
  std::erase_if(open_, [&](const auto& entry) {
    const bool is_over = entry.first.tag.empty() && entry.first.step < step;
    if (is_over) entry.second.round->Fail(StepIsGone(entry.first.step, step));
    return is_over;
  });
  has_open_round_ = !open_.empty();
}

Future<absl::Status> Group::DropSeatsOf(const std::string& worker) {
  Future<absl::Status> future;
  LockAndDropSeats(shared_from_this(), worker, future.promise());
  return future;
}

Detached Group::LockAndDropSeats(Self /*self*/, std::string worker, Promise<absl::Status> done) {
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  std::erase_if(open_, [&](const auto& entry) {
    return !entry.second.round->DropSeatsOf(worker, WorkerEvicted(name_, worker));
  });
  has_open_round_ = !open_.empty();
  done.Set(absl::OkStatus());
}

Task<absl::Status> Group::ReviewLocked() {
  kept_.Trim(environment_.now().steady);
  DropLost(nullptr);
  for (auto open = open_.begin(); open != open_.end();) {
    const Key key = (open++)->first;
    (co_await Advance(key)).IgnoreError();
  }
  idle_ = open_.empty() && kept_.empty();
  co_return absl::OkStatus();
}

void Group::DropLost(const Contributor* retrying) {
  std::erase_if(open_, [&](const auto& entry) { return !entry.second.round->DropLost(retrying); });
  has_open_round_ = !open_.empty();
}

absl::StatusOr<std::optional<Group::Key>> Group::TakeSeat(const Order& order,
                                                          Contribution contribution,
                                                          Reservation room, Caller& caller) {
  const Contributor& who = contribution.who;
  if (roster_->IsEvicted(who.worker)) return WorkerEvicted(name_, who.worker);
  const GroupSteps::Choice choice = steps_.Choose(order.request, who.worker, order.policy);
  Key key{order.tag, order.tag.empty() ? choice.step : 0};
  for (const auto& [held, open] : open_) {
    if (!order.tag.empty() || !held.tag.empty()) break;
    if (open.round->FindRequest(who) != nullptr) key = held;
  }
  GW_ASSIGN_OR_RETURN(std::optional<Answer> closed, FindClosedAnswer(key, who));
  if (order.only_repeats && (!closed || closed->disposition.outcome == Outcome::kLate))
    return StepIsGone(key.step, steps_.current());
  if (closed) {
    if (closed->disposition.outcome == Outcome::kLate) {
      roster_->events().Add(
          {{.worker = who.worker, .round = closed->round->number, .outcome = Outcome::kLate}});
    }
    caller.promise.Set(*std::move(closed));
    return std::nullopt;
  }
  if (key.step == choice.step) {
    EndEarlierSteps(choice, who.worker);
    // Discard a round that a killed job abandoned in the middle of this step, since the caller is
    // starting afresh.
    const auto left = open_.find(key);
    if (order.request.joining && order.request.step < key.step && left != open_.end() &&
        !left->second.round->Watched() && left->second.round->FindRequest(who) == nullptr) {
      open_.erase(left);
    }
  }

  const Time now = environment_.now().steady;
  Open fresh{GroupResult(environment_.memory, name_, max_tensors_)};
  const auto found = open_.find(key);
  Open& open = found == open_.end() ? fresh : found->second;
  if (!open.round) {
    if (open_.size() >= kMaxOpenTags) {
      return Error(Reason::kLimitExceeded, "group ", Quoted(name_), " has ", kMaxOpenTags,
                   " open rounds: check that its workers use the same tags");
    }
    open.round =
        std::make_unique<Round>(order.policy, open.result.layout(), roster_->members(), now, name_);
    // A worker that is not back yet may hold a result of this very step from before the restart.
    if (was_restarted_ && rounds_here_ == 0) open.round->ExpectAnyone(now + kRejoinWithin);
  }
  Round& round = *open.round;
  // A model's new policy applies from its next round.
  if (!agree_ && !SamePolicy(round.policy(), order.policy)) {
    return Error(Reason::kSettingsConflict, "the open round of group ", Quoted(name_), " has ",
                 FormatPolicy(round.policy()), ", not ", FormatPolicy(order.policy),
                 ": give every caller the same policy");
  }
  if (Round::Seat* seat = round.FindRequest(who)) {
    Round::AttachCaller(*seat, std::move(caller));
  } else if (Round::Seat* taken = round.FindWaiting(who.worker)) {
    Round::Rejoin(*taken, std::move(caller), Outcome::kLate);
  } else {
    GW_RETURN_IF_ERROR(CheckGuardedStep(round.policy(), *contribution.sent.layout));
    if (contribution.progress && IsGuarded(round.policy())) {
      return Error(Reason::kSettingsConflict, "the open round of model ", Quoted(name_),
                   " has no overlap: step again once it has closed");
    }
    if (contribution.counts()) GW_RETURN_IF_ERROR(open.result.Extend(contribution, room));
    if (key.tag.empty()) steps_.NoteSeat(key.step, order.request, who.worker);
    open.only_followers &= choice.follows;
    Round::AttachCaller(round.Add(std::move(contribution), /*waits=*/true, now), std::move(caller));
  }
  if (&open == &fresh) open_.emplace(key, std::move(fresh));
  return key;
}

absl::StatusOr<std::optional<Answer>> Group::FindClosedAnswer(const Key& key,
                                                              const Contributor& who) const {
  GW_ASSIGN_OR_RETURN(const Counted* counted, counted_.Find(who));
  GW_ASSIGN_OR_RETURN(const uint64_t* tagged, closed_tags_.Find({.id = key.tag}));
  if (counted != nullptr || tagged != nullptr) {
    const uint64_t round = counted != nullptr ? counted->round : *tagged;
    std::optional<Answer> answer = kept_.FindRound(round);
    if (!answer) {
      return Error(Reason::kResultGone, "round ", round, " of group ", Quoted(name_),
                   " has closed and its result is no longer kept: a tag or a request id can be "
                   "used only once, so continue with a new one");
    }
    answer->disposition =
        counted != nullptr
            ? counted->disposition
            : Disposition{Outcome::kLate, "the round tagged " + Quoted(key.tag) + " had closed"};
    return answer;
  }
  if (!key.tag.empty() || key.step >= steps_.current() || open_.contains(key)) return std::nullopt;
  std::optional<Answer> answer = kept_.FindStep(key.step);
  if (!answer) return StepIsGone(key.step, steps_.current());
  answer->disposition = {Outcome::kLate,
                         absl::StrCat("the round of step ", key.step, " had closed")};
  return answer;
}

void Group::EndEarlierSteps(GroupSteps::Choice choice, const std::string& worker) {
  const Key key{.step = choice.step};
  for (auto next = open_.begin(); next != open_.end() && next->first < key;) {
    const auto earlier = next++;
    Round& round = *earlier->second.round;
    // If the worker has a seat in that round, it has only stopped waiting, and the other workers
    // can still finish the step.
    if (round.HasSeatOf(worker)) continue;
    if (earlier->second.only_followers && !choice.follows && !open_.contains(key)) {
      open_.emplace(key, std::move(earlier->second));
    } else {
      round.Fail(StepIsGone(earlier->first.step, key.step));
    }
    open_.erase(earlier);
  }
}

absl::Status Group::StepIsGone(uint64_t step, uint64_t others) const {
  return Error(Reason::kResultGone, "this call is step ", step, " of group ", Quoted(name_),
               ", which has gone on to step ", others,
               " and has no result for it, as after a timeout or a restart of the server. The next "
               "call will be the next step. To skip to the other workers' step instead, load their "
               "state and join the group again");
}

Task<absl::Status> Group::Advance(Key key) {
  Open& open = open_.at(key);
  Round& round = *open.round;
  const Time now = environment_.now().steady;
  Verdict verdict = round.Review(*roster_, now);
  if (round.Overdue(now) && verdict != Verdict::kFull && verdict != Verdict::kEveryMemberIn) {
    // Queued contributions may have arrived in time, while another tag's uploads held the mutex.
    if (queued_ > 0) co_return absl::OkStatus();
    // Expire the round even if nobody waits for it. Otherwise it would hold its memory forever.
    if (!Closes(verdict)) verdict = Verdict::kExpired;
  }
  if (verdict == Verdict::kExpired)
    roster_->events().Add(round.Events(closed_rounds_ + 1, now, /*expired=*/true));
  const RoundDriver::Actions actions{
      .close = [&] { return CloseRound(key, open); },
      .fold =
          [&] {
            return round.Fold(environment_,
                              std::bind_front(&GroupResult::RunningSum, &open.result));
          },
      .staging = guarded_.get(),
      .tag = key.tag};
  const RoundDriver::Result result = co_await driver_.Advance(round, verdict, actions);
  if (result.ended) open_.erase(key);
  has_open_round_ = !open_.empty();
  co_return result.status;
}

Task<absl::Status> Group::CloseRound(const Key& key, Open& open) {
  Round& round = *open.round;
  if (round.overlapped()) {
    status_cache_.SetProvider(
        [this, status = StatusLocked(), tag = key.tag, describe = round.Describer()]() mutable {
          status.oldest_open_round.emplace(describe(environment_.now().steady)).tag = tag;
          return status;
        });
  }
  const absl::Cleanup clear_provider = [this] { status_cache_.SetProvider(nullptr); };
  co_await ResumeOn(environment_.executor);
  const Moment now = environment_.now();
  const std::shared_ptr<RoundRecord> record = round.Close(closed_rounds_ + 1, now);
  GW_CO_RETURN_IF_ERROR(co_await round.Screen(environment_));
  GW_CO_RETURN_IF_ERROR(round.FoldRows(std::bind_front(&GroupResult::RunningSum, &open.result)));
  Round::Work work = round.Gather();
  GW_CO_RETURN_IF_ERROR(co_await round.DropMinorities(environment_, work, agree_ != nullptr));
  GW_CO_ASSIGN_OR_RETURN(const BundleView view,
                         open.result.Take(round, record->total_weight, work));
  SharedBundle& result = *view.bundle;
  // A result that might overflow its type is not sent until it has been checked. A mean cannot
  // overflow, except in float16 when INT8 encoding has rounded the values up.
  const bool has_halves = std::ranges::any_of(
      *open.result.layout(),
      [](const Layout::Entry& entry) { return entry.spec.dtype == DataType::kFloat16; });
  const bool may_overflow =
      (round.policy().sum || has_halves) && !round.overlapped() && round.Bound() > kLargestHalf;
  // With overlap nothing is known beforehand, and a sum overflows as a local sum would.
  for (Reduction& reduction : work.reductions)
    reduction.may_overflow = may_overflow || (round.policy().sum && round.overlapped());
  std::unique_ptr<Pass> pass;
  GW_CO_RETURN_IF_ERROR(
      CatchAsStatus([&] { pass = environment_.aggregator.Combine(std::move(work.reductions)); }));

  Answer answer{.round = record, .tensors = view, .step = key.step};
  if (agree_) {
    GW_CO_ASSIGN_OR_RETURN(Agreement agreement, agree_(round, key.step));
    answer.agreement = std::make_shared<Agreement>(std::move(agreement));
  }
  const auto answer_all = [&] {
    round.ForEachCaller([&](Caller& caller) {
      Answer own = answer;
      own.disposition = caller.disposition;
      own.progress = caller.progress;
      caller.promise.Set(std::move(own));
    });
  };
  std::string skipped = round.ReasonToSkip();
  if (skipped.empty() && !may_overflow && !open.result.has_topk()) answer_all();
  const absl::Status status =
      co_await ApplyRound(environment_, round, *record, *pass, 1, work.places, result);
  if (!status.ok()) {
    result.Withdraw(status);
    co_return status;
  }
  if (may_overflow) skipped = DescribeOverflow(result.contents());
  if (skipped.empty() && open.result.has_topk()) {
    GW_CO_ASSIGN_OR_RETURN(answer.tensors,
                           co_await open.result.PackTopK(environment_.executor, round, view));
  }
  if (!skipped.empty()) answer.tensors->selection = std::make_shared<Selection>();
  if (agree_ && skipped.empty()) record->gradient_norm = pass->GradientNorm();
  round.NoteSquares(*pass);
  round.DropTensors();
  round.RecordOutcomes(++closed_rounds_, skipped, counted_);
  roster_->events().Add(round.Events(record->number, now.steady));
  roster_->FillSeats(record->workers, PlannedSeats(round.policy()));
  driver_.Record(round, record, *history_);
  ++rounds_here_;
  closed_tags_.Add(RequestId{.id = key.tag}, closed_rounds_);
  const size_t expected =
      round.policy().size > 0 ? round.policy().size : roster_->members()->size();
  const bool was_full = record->workers.size() >= expected;
  if (key.tag.empty()) steps_.NoteClosed(key.step, was_full);
  kept_.Add(answer, was_full, now.steady);
  kept_.Trim(now.steady);
  status_cache_.SetProvider(nullptr);
  result.Finish();
  answer_all();
  co_return absl::OkStatus();
}

}  // namespace gradwire::server
