#include "server/runtime/turns.h"

#include <utility>

namespace gradwire::server {

bool Turns::Queue(std::coroutine_handle<> handle) {
  absl::MutexLock lock(mutex_);
  if (!std::exchange(taken_, true)) return false;
  waiting_.push_back(handle);
  return true;
}

void Turns::StartNext() {
  absl::MutexLock lock(mutex_);
  if (waiting_.empty()) {
    taken_ = false;
    return;
  }
  executor_.Post(waiting_.front());
  waiting_.pop_front();
}

}  // namespace gradwire::server
