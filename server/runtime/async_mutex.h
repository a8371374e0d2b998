// A mutex for coroutines. Each model and each group has one as its state mutex, which is held by
// everything that changes that model or group.
#pragma once

#include <coroutine>
#include <deque>
#include <memory>

#include "absl/synchronization/mutex.h"
#include "server/runtime/executor.h"

namespace gradwire::server {

// A first-come, first-served lock whose waiters are suspended coroutines and so occupy no thread.
//
//   const AsyncMutex::Guard guard = co_await mutex.Lock();
//
// If the mutex is free, the coroutine continues on its current thread. If the coroutine has to
// wait, it is resumed on the executor.
class AsyncMutex {
 public:
  struct Unlocker {
    void operator()(AsyncMutex* mutex) const { mutex->Unlock(); }
  };
  using Guard = std::unique_ptr<AsyncMutex, Unlocker>;

  struct Awaiter : std::suspend_always {
    bool await_suspend(std::coroutine_handle<> handle) const { return mutex->Queue(handle); }
    Guard await_resume() const { return Guard(mutex); }

    AsyncMutex* mutex;
  };

  explicit AsyncMutex(Executor& executor) : executor_(executor) {}

  Awaiter Lock() { return {{}, this}; }
  // Returns how many coroutines are waiting for the mutex.
  size_t waiters() {
    absl::MutexLock lock(mutex_);
    return waiting_.size();
  }

 private:
  // Takes the mutex and returns false if it is free. Otherwise queues `handle` and returns true.
  bool Queue(std::coroutine_handle<> handle);
  void Unlock();

  Executor& executor_;
  absl::Mutex mutex_;
  bool locked_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<std::coroutine_handle<>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
