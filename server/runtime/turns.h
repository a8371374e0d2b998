#pragma once

#include <coroutine>
#include <deque>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "server/runtime/executor.h"

namespace gradwire::server {

// A lock for coroutines: first come, first served, and those who wait hold no thread.
//
//   const Turns::Turn turn = co_await turns.Take();
//
// A free turn is taken on the caller's thread; one that was waited for starts on the executor.
class Turns {
 public:
  struct EndTurn {
    void operator()(Turns* turns) const { turns->StartNext(); }
  };
  using Turn = std::unique_ptr<Turns, EndTurn>;

  struct Awaiter : std::suspend_always {
    bool await_suspend(std::coroutine_handle<> handle) const { return turns->Queue(handle); }
    Turn await_resume() const { return Turn(turns); }

    Turns* turns;
  };

  explicit Turns(Executor& executor) : executor_(executor) {}

  Awaiter Take() { return {{}, this}; }

 private:
  // False when the turn was free, and is now the caller's.
  bool Queue(std::coroutine_handle<> handle);
  void StartNext();

  Executor& executor_;
  absl::Mutex mutex_;
  bool taken_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<std::coroutine_handle<>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
