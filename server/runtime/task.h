#pragma once

#include <atomic>
#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

#include "server/runtime/executor.h"

namespace gradwire::server {

// A coroutine that starts when it is awaited. It lets work that waits (for a message, for memory,
// for its turn) read from top to bottom without holding a thread.
template <typename T>
class [[nodiscard]] Task {
 public:
  struct promise_type {
    struct ResumeCaller : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> done) noexcept {
        promise_type& promise = done.promise();
        return promise.RaceIsOver() ? promise.caller : std::noop_coroutine();
      }
    };

    Task get_return_object() {
      return Task(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    std::suspend_always initial_suspend() { return {}; }
    ResumeCaller final_suspend() noexcept { return {}; }
    void return_value(T result) { value.emplace(std::move(result)); }
    void unhandled_exception() { exception = std::current_exception(); }

    // True for the second of the task finishing and its caller suspending. A task that finishes
    // without waiting returns to its caller instead of resuming it, so loops cannot grow the stack.
    bool RaceIsOver() { return arrived.exchange(true); }

    std::coroutine_handle<> caller;
    std::atomic<bool> arrived = false;
    std::optional<T> value;
    std::exception_ptr exception;
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return false; }
  bool await_suspend(std::coroutine_handle<> caller) {
    promise_type& promise = handle_.promise();
    promise.caller = caller;
    handle_.resume();
    return !promise.RaceIsOver();
  }
  T await_resume() {
    promise_type& promise = handle_.promise();
    if (!promise.value) std::rethrow_exception(promise.exception);
    return *std::move(promise.value);
  }

 private:
  explicit Task(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// A coroutine that starts at once and that nobody awaits. It owns what it was passed by value.
struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

// `co_await ResumeOn{executor}` goes on at the back of the executor's queue.
struct ResumeOn : std::suspend_always {
  explicit ResumeOn(Executor& target) : executor(target) {}
  void await_suspend(std::coroutine_handle<> handle) const { executor.Post(handle); }

  Executor& executor;
};

}  // namespace gradwire::server
