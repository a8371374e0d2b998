#include "server/rpc/call.h"

#include <utility>

#include "common/base/text.h"
#include "common/wire/errors.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// gRPC cannot send a status while a write is pending. The client gets this long to accept the
// write, and so receive the status too, before the call is cancelled.
constexpr Seconds kLastWriteGrace{0.2};

// Runs `handler`, and converts any exception into a status.
Task<absl::Status> Caught(Task<absl::Status> handler) {
  try {
    co_return co_await handler;
  } catch (...) {
    co_return CatchAsStatus([] { throw; });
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
    const Time deadline = std::min<Time>(call->reader_slot_.deadline, call->handler_slot_.deadline);
    if (shutting_down_ || deadline <= now) call->waker()();
  }
}

void Calls::CheckAccess() {
  absl::MutexLock lock(mutex_);
  for (Call* call : open_) {
    if (call->revoked_) continue;
    absl::MutexLock reading(call->claim_mutex_);
    call->revocation_ = call->authority_(call->claim_);
    if (call->revocation_.ok()) continue;
    call->revoked_ = true;
    call->waker()();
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

absl::Status Call::Require(Claim claim) {
  absl::MutexLock lock(claim_mutex_);
  claim_ = std::move(claim);
  return authority_(claim_);
}

absl::Status Call::RequireWrite(std::string_view deed) {
  absl::MutexLock lock(claim_mutex_);
  claim_.access = Access::kWrite;
  claim_.deed = deed;
  return authority_(claim_);
}

void Call::Start(Task<absl::Status> handler) {
  self_ = shared_from_this();
  Run(self_, std::move(handler));
}

std::string_view Call::header(const char* name) const {
  const auto found = context_.client_metadata().find(name);
  if (found == context_.client_metadata().end()) return "";
  return {found->second.data(), found->second.size()};
}

Waker Call::waker() {
  return [engine = calls_.engine_, weak = weak_from_this()] {
    engine->Run([weak] {
      if (const std::shared_ptr<Call> call = weak.lock()) call->Resume();
    });
  };
}

void Call::StartConcurrentReader(Task<absl::Status> reading) {
  has_reader_ = true;
  RunReader(shared_from_this(), std::move(reading));
}

Task<absl::Status> Call::AwaitReading() {
  while (has_reader_) GW_CO_RETURN_IF_ERROR(co_await Sleep());
  co_return reading_failed_ ? reading_failure_ : absl::OkStatus();
}

Task<absl::Status> Call::Sleep(Time deadline) { return SleepIn(handler_slot_, deadline); }

Task<absl::Status> Call::SleepIn(WaitSlot& slot, Time deadline) {
  GW_CO_RETURN_IF_ERROR(Interruption());
  co_await NextEvent{{}, &slot, std::min(deadline, alarm_)};
  co_return absl::OkStatus();
}

Task<absl::StatusOr<bool>> Call::Complete(Operation& operation, IoTimeout io_timeout, Check check) {
  GW_CO_RETURN_IF_ERROR(co_await AwaitClient(
      operation, [&operation] { return !operation.pending; }, io_timeout, std::move(check)));
  co_return operation.ok;
}

Task<absl::Status> Call::AwaitClient(const Operation& operation, std::function<bool()> done,
                                     IoTimeout io_timeout, Check check) {
  const Seconds timeout = calls_.limits_.idle_timeout;
  Time deadline = io_timeout == IoTimeout::kUnlimited ? Time::max() : After(Clock::now(), timeout);
  while (!done()) {
    if (check) GW_CO_RETURN_IF_ERROR(check());
    // A client may finish its upload before it starts to read, so a write does not time out while
    // the upload is in progress.
    if (&operation == &write_ && has_reader_) deadline = After(Clock::now(), timeout);
    if (Clock::now() >= deadline) {
      co_return Error(Reason::kIdle, "the caller ", &operation == &read_ ? "sent" : "read",
                      " nothing for ", timeout.count(),
                      " s: try again, or raise the server's --idle-timeout");
    }
    GW_CO_RETURN_IF_ERROR(co_await SleepIn(SlotFor(operation), deadline));
  }
  co_return absl::OkStatus();
}

void Call::OnOperationDone(Operation& operation, bool ok) {
  operation.ok = ok;
  operation.pending = false;
  SlotFor(operation).Wake();
}

void Call::OnCancelled() {
  cancelled_ = true;
  Resume();
}

void Call::OnFinished() {
  if (on_ended_well_ && !cancelled_) on_ended_well_();
  if (failed_ || cancelled_) loans_.Abandon();
  const std::shared_ptr<Call> last = std::move(self_);
}

bool Call::NextEvent::await_suspend(std::coroutine_handle<> handle) const {
  absl::MutexLock lock(slot->mutex);
  if (std::exchange(slot->event_missed, false)) return false;
  slot->deadline = deadline;
  slot->sleeper = handle;
  return true;
}

Detached Call::Run(std::shared_ptr<Call> /*self*/, Task<absl::Status> handler) {
  absl::Status status = calls_.Add(*this);
  status.Update(Interruption());
  if (status.ok()) status = co_await Caught(std::move(handler));
  // A failed upload may have caused the handler's error, and says more.
  if (!status.ok() && reading_failed_) status = reading_failure_;

  if (has_reader_) {
    cancelled_ = true;
    reader_slot_.Wake();
    while (has_reader_) co_await NextEvent{{}, &handler_slot_, Time::max()};
  }
  const Time patience_ends = After(Clock::now(), kLastWriteGrace);
  while (write_.pending && Clock::now() < patience_ends)
    co_await NextEvent{{}, &handler_slot_, patience_ends};
  if (write_.pending) context_.TryCancel();
  while (write_.pending) co_await NextEvent{{}, &handler_slot_, Time::max()};

  if (const std::optional<Reason> reason = ReasonOf(status)) metrics().Count(*reason);
  if (!status.ok()) {
    const bool notable =
        absl::IsInternal(status) || absl::IsDeadlineExceeded(status) ||
        (absl::IsResourceExhausted(status) && ReasonOf(status) != Reason::kTableFull);
    spdlog::log(notable ? spdlog::level::warn : spdlog::level::debug, "call from {}: {}",
                context_.peer(), Printable(status.message()));
  }
  calls_.Remove(*this);
  failed_ = !status.ok();
  SendStatus(wire::ToGrpc(status, context_));
}

Detached Call::RunReader(std::shared_ptr<Call> /*self*/, Task<absl::Status> reading) {
  // Destroying the task ends its upload, which may fail the round. Its own failure is stored first.
  {
    Task<absl::Status> task = Caught(std::move(reading));
    reading_failure_ = co_await task;
    reading_failed_ = !reading_failure_.ok();
  }
  has_reader_ = false;
  handler_slot_.Wake();
}

absl::Status Call::Interruption() const {
  if (revoked_) return revocation_;
  if (reading_failed_) return reading_failure_;
  if (calls_.shutting_down_) {
    return Error(Reason::kShuttingDown, "the server is shutting down: try again when it is back");
  }
  return cancelled_ ? absl::CancelledError("the caller has gone") : absl::OkStatus();
}

void Call::Resume() {
  reader_slot_.Wake();
  handler_slot_.Wake();
}

void Call::WaitSlot::Wake() {
  std::coroutine_handle<> woken;
  {
    absl::MutexLock lock(mutex);
    woken = std::exchange(sleeper, nullptr);
    event_missed = !woken;
    deadline = Time::max();
  }
  if (woken) woken.resume();
}

}  // namespace gradwire::server
