#pragma once

#include <functional>
#include <memory>

namespace gradwire::server {

// Tells a sleeper to look again. It may run under any lock, so it only schedules work.
using Waker = std::function<void()>;

// Wakes its subscribers whenever something changes. Thread-safe.
class Signal {
 public:
  // Subscribed for as long as it lives, which may be longer than the signal does.
  using Subscription = std::shared_ptr<void>;

  Signal();

  [[nodiscard]] Subscription Subscribe(Waker waker);
  void Raise();

 private:
  struct Subscribers;
  std::shared_ptr<Subscribers> subscribers_;
};

}  // namespace gradwire::server
