#pragma once

#include <cstddef>
#include <deque>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/synchronization/mutex.h"

namespace gradwire::server {

// Where arithmetic runs, away from gRPC's threads. Jobs start in the order they were posted.
class Executor {
 public:
  virtual ~Executor() = default;

  // Never runs `job` before it returns, so it may be called under any lock.
  virtual void Post(absl::AnyInvocable<void()> job) = 0;
  virtual size_t threads() const = 0;
};

class ThreadPool final : public Executor {
 public:
  // Throws std::system_error if the system refuses a thread.
  explicit ThreadPool(size_t threads);
  ~ThreadPool() override { Finish(); }

  void Post(absl::AnyInvocable<void()> job) override;
  size_t threads() const override { return size_; }

  // Runs every job, also those that jobs post, then ends the threads.
  void Finish();

 private:
  void Work();

  const size_t size_;
  absl::Mutex mutex_;
  absl::CondVar posted_;
  std::deque<absl::AnyInvocable<void()>> jobs_ ABSL_GUARDED_BY(mutex_);
  bool finishing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace gradwire::server
