// Runs RPC handlers as coroutines on gRPC's callback API. Call gives a handler its ways to wait,
// and Calls tracks all open RPCs. reactors.h adds the reading and writing of messages.
#pragma once

#include <atomic>
#include <coroutine>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/status_macros.h"
#include "grpc/event_engine/event_engine.h"
#include "grpcpp/server_context.h"
#include "server/rpc/metrics.h"
#include "server/rpc/scope.h"
#include "server/runtime/future.h"
#include "server/runtime/memory_session.h"
#include "server/runtime/moment.h"
#include "server/runtime/signal.h"
#include "server/runtime/task.h"

namespace gradwire::server {

class Call;

// The set of open calls. It enforces their limit, timeouts, revocation and shutdown. Thread-safe.
class Calls {
 public:
  struct Limits {
    size_t streams;
    Seconds idle_timeout;
  };

  explicit Calls(Limits limits) : limits_(limits) {}

  size_t size() const;
  // Returns whether a call that only speeds up others may stay. It must leave room for the rest.
  bool has_room_for_optional() const { return size() <= limits_.streams / 2; }
  Seconds idle_timeout() const { return limits_.idle_timeout; }
  CallMetrics& metrics() { return metrics_; }
  // Wakes the calls whose deadlines have passed. Calls have no timers, so call this frequently.
  void Tick(Time now);
  // Checks each call's claim again, and ends the calls that may no longer make theirs.
  void CheckAccess();
  // Ends every open call, and every future one, with SHUTTING_DOWN.
  void ShutDown();

 private:
  friend class Call;

  absl::Status Add(Call& call);
  void Remove(Call& call);

  const Limits limits_;
  CallMetrics metrics_;
  const std::shared_ptr<grpc_event_engine::experimental::EventEngine> engine_ =
      grpc_event_engine::experimental::GetDefaultEventEngine();
  std::atomic<bool> shutting_down_ = false;
  mutable absl::Mutex mutex_;
  absl::flat_hash_set<Call*> open_ ABSL_GUARDED_BY(mutex_);
};

// Says how long a read or a write may take. A call that holds memory uses kIdleTimeout, so that a
// stalled client cannot keep that memory.
enum class IoTimeout : uint8_t { kIdleTimeout, kUnlimited };

// One RPC, served by a handler coroutine on gRPC's threads. The RPC finishes when the handler
// returns. The handler has only one way to wait: it sleeps until any event occurs, and then checks
// its condition again.
//
// With overlap, where the reply is sent while the upload is still arriving, a second coroutine does
// the reading, possibly on another thread.
class Call : public std::enable_shared_from_this<Call> {
 public:
  // A condition that is evaluated during a wait. Returning an error ends the wait with that error.
  using Check = std::function<absl::Status()>;

  Call(Calls& calls, grpc::CallbackServerContext& context, Authority authority)
      : calls_(calls), context_(context), authority_(std::move(authority)) {}
  virtual ~Call() = default;

  // Runs `handler`, and sends its result as the RPC's status.
  void Start(Task<absl::Status> handler);
  // Makes `claim` the call's, and fails unless the caller may make it. The call ends if that
  // changes later, as when its token is revoked or its worker is evicted.
  absl::Status Require(Claim claim);
  // Raises the call's claim to kWrite, because of `deed`, which must be a literal.
  absl::Status RequireWrite(std::string_view deed);
  // These ask without changing the call's claim.
  bool MayWrite() const { return authority_({Access::kWrite}).ok(); }
  bool MayRead(Claim::Kind kind, const std::string& name) const {
    return authority_({.kind = kind, .name = name}).ok();
  }
  // Sets a callback that runs if the call finishes without having been cancelled, that is, with its
  // status sent and no sign that the client was lost.
  void WhenEndedWell(std::function<void()> callback) { on_ended_well_ = std::move(callback); }

  CallMetrics& metrics() { return calls_.metrics(); }
  CallLoans& loans() { return loans_; }
  // Returns the value of a request header, or "" if the client did not send it.
  std::string_view header(const char* name) const;
  // Returns a function that wakes this call. It may be called on any thread, even after the call
  // has ended.
  Waker waker();
  // Suspends the handler until a waker is called or `deadline` passes. It may also wake spuriously.
  // Fails if the call has been interrupted, for example by cancellation or shutdown.
  Task<absl::Status> Sleep(Time deadline = Time::max());

  // Makes every later sleep end by `time`, so that a Check can enforce that deadline.
  void SetAlarm(Time time) { alarm_ = time; }

  // Starts `reading` as a second coroutine that runs concurrently with the handler. It may wait
  // only in reads and in SleepInReader, and must own everything that it uses except the call. If it
  // fails, the handler's next wait fails with the same error.
  void StartConcurrentReader(Task<absl::Status> reading);
  // The equivalent of Sleep for the coroutine that StartConcurrentReader started.
  Task<absl::Status> SleepInReader() { return SleepIn(reader_slot_, Time::max()); }
  // Waits for the coroutine that StartConcurrentReader started, if any, and returns its status.
  Task<absl::Status> AwaitReading();

  // These wait for a client whose bytes travel outside the call, as if for a read or a write: they
  // fail when `check` does, or after the idle timeout. Whatever makes `done` true must wake the
  // call.
  Task<absl::Status> AwaitSending(std::function<bool()> done) {
    return AwaitClient(read_, std::move(done), IoTimeout::kIdleTimeout, nullptr);
  }
  Task<absl::Status> AwaitReceiving(std::function<bool()> done, Check check) {
    return AwaitClient(write_, std::move(done), IoTimeout::kIdleTimeout, std::move(check));
  }

  // Waits for `future` and returns its value, or an error if the call is interrupted first.
  // `Result` is a Status or a StatusOr.
  template <typename Result>
  Task<Result> Wait(Future<Result> future) {
    future.NotifyWhenReady(waker());
    while (true) {
      if (std::optional<Result> result = future.Take()) co_return *std::move(result);
      GW_CO_RETURN_IF_ERROR(co_await Sleep());
    }
  }

 protected:
  // The state of a read or a write that has been handed to gRPC.
  struct Operation {
    std::atomic<bool> pending = false;
    bool ok = false;
  };

  // Waits for `operation` and returns gRPC's `ok` flag. Fails if `check` (which may be null) fails,
  // if the idle timeout passes, or if the call is interrupted.
  Task<absl::StatusOr<bool>> Complete(Operation& operation, IoTimeout io_timeout, Check check);
  // The reactor forwards gRPC's callbacks to these three methods.
  void OnOperationDone(Operation& operation, bool ok);
  void OnCancelled();
  void OnFinished();

  Operation read_;
  Operation write_;

 private:
  friend class Calls;

  // Holds one sleeping coroutine. A Wake that finds no sleeper is remembered, and makes the next
  // sleep return immediately.
  struct WaitSlot {
    std::atomic<Time> deadline = Time::max();
    absl::Mutex mutex;
    std::coroutine_handle<> sleeper ABSL_GUARDED_BY(mutex);
    bool event_missed ABSL_GUARDED_BY(mutex) = false;

    void Wake();
  };

  // An awaitable that suspends the coroutine in `slot` until the slot is woken.
  struct NextEvent : std::suspend_always {
    bool await_suspend(std::coroutine_handle<> handle) const;

    WaitSlot* slot;
    Time deadline;
  };

  virtual void SendStatus(grpc::Status status) = 0;

  Detached Run(std::shared_ptr<Call> self, Task<absl::Status> handler);
  Detached RunReader(std::shared_ptr<Call> self, Task<absl::Status> reading);
  Task<absl::Status> SleepIn(WaitSlot& slot, Time deadline);
  Task<absl::Status> AwaitClient(const Operation& operation, std::function<bool()> done,
                                 IoTimeout io_timeout, Check check);
  WaitSlot& SlotFor(const Operation& operation) {
    return &operation == &read_ ? reader_slot_ : handler_slot_;
  }
  // Returns the reason why the call must end early, or OK if it may continue.
  absl::Status Interruption() const;
  void Resume();

  Calls& calls_;
  grpc::CallbackServerContext& context_;
  const Authority authority_;
  // Keeps the call alive until gRPC is done with it.
  std::shared_ptr<Call> self_;
  absl::Mutex claim_mutex_;
  Claim claim_ ABSL_GUARDED_BY(claim_mutex_);
  // Why the claim no longer holds. Written before `revoked_` is set, and read only afterwards.
  absl::Status revocation_;
  std::atomic<bool> revoked_ = false;
  std::function<void()> on_ended_well_;
  CallLoans loans_;
  bool failed_ = false;
  Time alarm_ = Time::max();
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> has_reader_ = false;
  // The reading coroutine's error. Written before `reading_failed_` is set, and read only
  // afterwards.
  absl::Status reading_failure_;
  std::atomic<bool> reading_failed_ = false;
  WaitSlot reader_slot_;
  WaitSlot handler_slot_;
};

}  // namespace gradwire::server
