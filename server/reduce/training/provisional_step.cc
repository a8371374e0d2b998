#include "server/reduce/training/provisional_step.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/round/overlap.h"
#include "server/reduce/tensor_list.h"

namespace gradwire::server {
namespace {

// A round that has stood still for this long gives way to other work on its model. That work may
// come from a worker that will confirm only afterwards.
constexpr Seconds kStandstillBeforeGivingWay{2};

}  // namespace

absl::Status Withdrawn(std::string_view why) {
  return Error(Reason::kWithdrawn, "the provisional contribution has not counted, because ", why,
               ": send it as an ordinary one");
}

Task<absl::Status> ProvisionalStep::Begin(Round::Work& work, const GetState& get_state) {
  GW_CO_ASSIGN_OR_RETURN(saved_state_, get_state());
  Round::Work ordered;
  std::vector<bool> taken(work.places.size());
  for (const Round::Seat& seat : round_.seats()) {
    for (const uint32_t place : seat.contribution.places) {
      const size_t i = std::ranges::lower_bound(work.places, place) - work.places.begin();
      if (i == taken.size() || work.places[i] != place || taken[i]) continue;
      taken[i] = true;
      ordered.places.push_back(place);
      ordered.reductions.push_back(std::move(work.reductions[i]));
    }
  }
  work = std::move(ordered);
  if (co_await ReadFromCopy(environment_, saved_state_)) co_return absl::OkStatus();
  co_return Withdrawn("the server has no room for a copy of the optimizer's state");
}

absl::Status ProvisionalStep::MakeReply(const BundleView& usual,
                                        const std::vector<uint32_t>& places) {
  const Bundle& whole = usual.bundle->contents();
  std::vector<bool> is_reduced(whole.layout->size());
  for (const uint32_t place : places) is_reduced[place] = true;
  // What the round leaves unchanged can be sent at once. An alias must follow its owner.
  Selection order;
  Selection aliases;
  for (const uint32_t place : *usual.selection) {
    if (!is_reduced[place]) ((*whole.layout)[place].is_alias() ? aliases : order).push_back(place);
  }
  for (const uint32_t place : places) {
    outputs_.push_back(order.size());
    order.push_back(place);
  }
  order.insert(order.end(), aliases.begin(), aliases.end());

  ViewBuilder reply;
  for (const uint32_t place : order) GW_RETURN_IF_ERROR(reply.AddFrom(usual, place));
  reply_ = std::move(reply).BuildUnfinished(usual.bundle);
  if (!outputs_.empty()) reply_.bundle->Advance({outputs_.front(), 0});
  return absl::OkStatus();
}

Task<absl::Status> ProvisionalStep::Apply(const PreparedStep& step,
                                          const AnswerEarly& answer_early) {
  const BundleView usual = step.changes.Since(step.current->info.version, *step.next);
  GW_CO_RETURN_IF_ERROR(MakeReply(usual, step.reduced));
  answer_early(step.next, &reply_);
  ++environment_.overlapping;
  const absl::Cleanup end_overlap = [this] { --environment_.overlapping; };
  const auto check = [this](size_t slices) { return Check(slices); };
  GW_CO_RETURN_IF_ERROR(co_await ApplyAsUploaded(environment_, round_, step.record, step.pass,
                                                 step.reduced, outputs_, *reply_.bundle, check));
  while (true) {
    const Future<bool> news;
    const Waker waker = [promise = news.promise()] { Promise(promise).Set(true); };
    std::vector<Signal::Subscription> subscriptions;
    subscriptions.push_back(environment_.ticks.Subscribe(waker));
    for (const Round::Seat& seat : round_.seats())
      subscriptions.push_back(seat.contribution.progress->changed().Subscribe(waker));
    const size_t confirmed = round_.CountWhole();
    if (confirmed == round_.seats().size()) break;
    GW_CO_RETURN_IF_ERROR(Check(step.pass.slice_count() + confirmed));
    co_await Await(news, environment_.executor);
  }
  step.record.metrics = round_.TakeConfirmedMetrics();
  co_return absl::OkStatus();
}

absl::Status ProvisionalStep::Check(size_t progress) {
  using State = UploadProgress::State;
  for (const Round::Seat& seat : round_.seats()) {
    const State state = seat.contribution.upload_state();
    if (state != State::kLost && state != State::kNotFinite) continue;
    return Withdrawn(absl::StrCat("that of ", Quoted(seat.contribution.who.worker),
                                  state == State::kLost ? " was cut off" : " is not finite"));
  }
  const Time now = environment_.now().steady;
  if (std::exchange(progress_, progress) != progress) progressed_at_ = now;
  if (round_.CountWhole() == round_.seats().size()) return absl::OkStatus();
  if (environment_.stopping) return Withdrawn("the server is shutting down");
  if (round_.Overdue(now)) return Withdrawn("a worker did not confirm within the round's timeout");
  // One of the waiters is the periodic review of this round.
  if (now - progressed_at_ > kStandstillBeforeGivingWay && state_mutex_.waiters() > 1)
    return Withdrawn("another call needed the model");
  return absl::OkStatus();
}

}  // namespace gradwire::server
