#include "server/reduce/round/round_driver.h"

#include "common/base/text.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// A bad worker is an outlier in every round, and rounds may close thousands of times a second.
constexpr std::chrono::seconds kBetweenWarnings{10};

}  // namespace

RoundDriver::RoundDriver(Environment& environment, std::string_view kind, std::string name,
                         AsyncMutex& state_mutex, Action review)
    : environment_(environment),
      kind_(kind),
      name_(std::move(name)),
      state_mutex_(state_mutex),
      review_(std::move(review)) {}

void RoundDriver::Watch(Roster& roster, std::weak_ptr<void> owner) {
  const auto review = [this, owner = std::move(owner)] {
    if (std::shared_ptr<void> alive = owner.lock()) RequestReview(std::move(alive));
  };
  roster_changes_ = roster.changed().Subscribe(
      [&executor = environment_.executor, review] { executor.Post(review); });
}

void RoundDriver::RequestReview(std::shared_ptr<void> owner) {
  if (!review_is_queued_.exchange(true)) Review(std::move(owner));
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the coroutine must own the pointer.
Detached RoundDriver::Review(std::shared_ptr<void> /*self*/) {
  const AsyncMutex::Guard guard = co_await state_mutex_.Lock();
  review_is_queued_ = false;
  (co_await review_()).IgnoreError();
}

Task<RoundDriver::Result> RoundDriver::Advance(Round& round, Verdict verdict,
                                               const Actions& actions) {
  // During a shutdown, members leave only because the server does. A round that closed without them
  // would give another result than it does after the restart.
  if (environment_.stopping && (verdict != Verdict::kFull || round.overlapped()))
    co_return Result();
  absl::Status status;
  if (verdict == Verdict::kExpired) {
    const std::string tag = actions.tag.empty() ? "" : ", tag " + Quoted(actions.tag) + ",";
    status = round.Expiry(absl::StrCat(kind_, " ", Quoted(name_), tag));
  } else if (Closes(verdict)) {
    opposition_.Review(round);
    status = co_await actions.close();
  } else if (environment_.memory.waiting() != Claimant::kNobody && round.CanFold()) {
    status = co_await actions.fold();
  } else if (IsGuarded(round.policy())) {
    round.TieSeats(*actions.staging);
  }
  if (status.ok()) co_return Result{status, Closes(verdict)};
  spdlog::warn("{} {}: {}", kind_, name_, status.message());
  // Contributions that were answered ACCEPTED will not be sent again, so they outlast a timeout.
  if (verdict == Verdict::kExpired && round.FailWaiting(status)) co_return Result{status};
  round.Fail(status);
  co_return Result{status, /*ended=*/true};
}

void RoundDriver::Record(const Round& round, const std::shared_ptr<RoundRecord>& record,
                         History& history) {
  outliers_.Complete(round.seats(), *record);
  history.Add(record);
  const Time now = environment_.now().steady;
  if (record->outliers.empty() || now < next_warning_) return;
  next_warning_ = now + kBetweenWarnings;
  const std::span<const std::string> outliers = record->outliers;
  size_t worst = std::ranges::find(record->workers, outliers.front()) - record->workers.begin();
  for (size_t i = worst; i < record->workers.size() && record->workers[i] == outliers.front(); ++i)
    worst = record->norms[i] > record->norms[worst] ? i : worst;
  const Round::Seat& seat = round.seats()[worst];
  spdlog::warn(
      "{} {}: worker {} is an outlier in round {}: it sent a norm of {:.3g} with a weight of "
      "{:.3g}{}{}",
      kind_, name_, outliers.front(), record->number, record->norms[worst], seat.claimed_weight,
      seat.opposes ? ", and keeps pointing against the other workers" : "",
      outliers.size() > 1 ? ". Other outliers: " + FormatNames(outliers.subspan(1)) : "");
}

}  // namespace gradwire::server
