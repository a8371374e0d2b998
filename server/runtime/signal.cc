#include "server/runtime/signal.h"

#include <list>

#include "absl/synchronization/mutex.h"

namespace gradwire::server {

struct Signal::Subscribers {
  absl::Mutex mutex;
  std::list<Waker> wakers ABSL_GUARDED_BY(mutex);
};

Signal::Signal() : subscribers_(std::make_shared<Subscribers>()) {}

Signal::Subscription Signal::Subscribe(Waker waker) {
  absl::MutexLock lock(subscribers_->mutex);
  const auto place = subscribers_->wakers.insert(subscribers_->wakers.end(), std::move(waker));
  return {&*place, [subscribers = subscribers_, place](void* /*waker*/) {
            absl::MutexLock erasing(subscribers->mutex);
            subscribers->wakers.erase(place);
          }};
}

void Signal::Raise() {
  absl::MutexLock lock(subscribers_->mutex);
  for (const Waker& waker : subscribers_->wakers) waker();
}

}  // namespace gradwire::server
