#include "server/rpc/call.h"

#include <utility>

#include "common/base/text.h"
#include "common/wire/errors.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// A status cannot follow a write that is stuck. This long, the reader may still take both.
constexpr Seconds kLastWriteGrace{0.2};

Task<absl::Status> Caught(Task<absl::Status> handler) {
  try {
    co_return co_await handler;
  } catch (...) {
    co_return Guarded([] { throw; });
  }
}

}  // namespace

size_t Calls::size() const {
  absl::MutexLock lock(mutex_);
  return open_.size();
}

void Calls::Tick(Time now) {
  absl::MutexLock lock(mutex_);
  for (Call* call : open_) {
    if (shutting_down_ || call->deadline_.load() <= now) call->waker()();
  }
}

void Calls::ShutDown() {
  shutting_down_ = true;
  Tick(Clock::now());
}

absl::Status Calls::Add(Call& call) {
  absl::MutexLock lock(mutex_);
  if (open_.size() >= limits_.streams) {
    return Error(Reason::kTooManyStreams, "the server has ", open_.size(),
                 " calls open: close some, or raise its --max-streams");
  }
  open_.insert(&call);
  return absl::OkStatus();
}

void Calls::Remove(Call& call) {
  absl::MutexLock lock(mutex_);
  open_.erase(&call);
}

void Call::Start(Task<absl::Status> handler) {
  self_ = shared_from_this();
  Run(self_, std::move(handler));
}

Waker Call::waker() {
  return [engine = calls_.engine_, weak = weak_from_this()] {
    engine->Run([weak] {
      if (const std::shared_ptr<Call> call = weak.lock()) call->Resume();
    });
  };
}

Task<absl::Status> Call::Sleep(Time deadline) {
  GW_CO_RETURN_IF_ERROR(Interruption());
  co_await NextEvent{{}, this, std::min(deadline, alarm_)};
  co_return absl::OkStatus();
}

Task<absl::StatusOr<bool>> Call::Complete(Operation& operation, Patience patience, Check check) {
  const Seconds timeout = calls_.limits_.idle_timeout;
  const Time deadline =
      patience == Patience::kUnlimited ? Time::max() : After(Clock::now(), timeout);
  while (operation.pending) {
    if (check) GW_CO_RETURN_IF_ERROR(check());
    if (Clock::now() >= deadline) {
      co_return Error(Reason::kIdle, "the caller ", &operation == &read_ ? "sent" : "read",
                      " nothing for ", timeout.count(),
                      " s: try again, or raise the server's --idle-timeout");
    }
    GW_CO_RETURN_IF_ERROR(co_await Sleep(deadline));
  }
  co_return operation.ok;
}

void Call::OnOperationDone(Operation& operation, bool ok) {
  operation.ok = ok;
  operation.pending = false;
  Resume();
}

void Call::OnCancelled() {
  cancelled_ = true;
  Resume();
}

void Call::OnFinished() { const std::shared_ptr<Call> last = std::move(self_); }

bool Call::NextEvent::await_suspend(std::coroutine_handle<> handle) const {
  absl::MutexLock lock(call->mutex_);
  if (std::exchange(call->event_missed_, false)) return false;
  call->deadline_ = deadline;
  call->sleeper_ = handle;
  return true;
}

Detached Call::Run(std::shared_ptr<Call> /*self*/, Task<absl::Status> handler) {
  absl::Status status = calls_.Add(*this);
  status.Update(Interruption());
  if (status.ok()) status = co_await Caught(std::move(handler));

  const Time patience_ends = After(Clock::now(), kLastWriteGrace);
  while (write_.pending && Clock::now() < patience_ends)
    co_await NextEvent{{}, this, patience_ends};
  if (write_.pending) context_.TryCancel();
  while (write_.pending) co_await NextEvent{{}, this, Time::max()};

  if (const std::optional<Reason> reason = ReasonOf(status)) metrics().Count(*reason);
  if (!status.ok()) {
    const bool notable =
        absl::IsInternal(status) || absl::IsDeadlineExceeded(status) ||
        (absl::IsResourceExhausted(status) && ReasonOf(status) != Reason::kTableFull);
    spdlog::log(notable ? spdlog::level::warn : spdlog::level::debug, "call from {}: {}",
                context_.peer(), Printable(status.message()));
  }
  calls_.Remove(*this);
  SendStatus(wire::ToGrpc(status, context_));
}

absl::Status Call::Interruption() const {
  if (calls_.shutting_down_) {
    return Error(Reason::kShuttingDown, "the server is shutting down: try again when it is back");
  }
  return cancelled_ ? absl::CancelledError("the caller has gone") : absl::OkStatus();
}

void Call::Resume() {
  std::coroutine_handle<> sleeper;
  {
    absl::MutexLock lock(mutex_);
    sleeper = std::exchange(sleeper_, nullptr);
    event_missed_ = !sleeper;
    deadline_ = Time::max();
  }
  if (sleeper) sleeper.resume();
}

}  // namespace gradwire::server
