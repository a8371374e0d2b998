// For handlers that ask a Trainer again whenever something has changed.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "server/rpc/call.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// Wakes a call when a watched signal is raised, and remembers that it was. A wake-up alone would be
// lost if the call were waiting for a model's state mutex at that time.
class ChangeCounter {
 public:
  explicit ChangeCounter(Call& call)
      : waker_([changes = changes_, wake = call.waker()] {
          ++*changes;
          wake();
        }) {}

  void Watch(Signal& signal) { subscriptions_.push_back(signal.Subscribe(waker_)); }
  // Returns whether anything has changed since the last call.
  bool TakeChange() { return changes_->exchange(0) > 0; }

 private:
  const std::shared_ptr<std::atomic<uint64_t>> changes_ = std::make_shared<std::atomic<uint64_t>>();
  const Waker waker_;
  std::vector<Signal::Subscription> subscriptions_;
};

}  // namespace gradwire::server
