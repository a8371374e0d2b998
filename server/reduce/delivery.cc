#include "server/reduce/delivery.h"

#include <algorithm>
#include <utility>

namespace gradwire::server {

Delivery::Progress Delivery::progress() const {
  absl::MutexLock lock(mutex_);
  return progress_;
}

void Delivery::Update(Progress progress, std::string why) {
  {
    absl::MutexLock lock(mutex_);
    if (progress_.state != State::kComing) return;
    progress_ = {std::max(progress_.reached, progress.reached), progress.state};
    why_ = std::move(why);
  }
  changed_.Raise();
}

void Delivery::Lose(std::string why) { Update({.state = State::kLost}, std::move(why)); }

void Delivery::PauseAt(std::optional<Position> position) {
  absl::MutexLock lock(mutex_);
  pause_at_ = position;
  if (resume_ && !IsAhead()) std::exchange(resume_, nullptr)();
}

bool Delivery::Paused(Waker resume) {
  absl::MutexLock lock(mutex_);
  if (!IsAhead()) return false;
  resume_ = std::move(resume);
  return true;
}

bool Delivery::IsAhead() const {
  return progress_.state == State::kComing && pause_at_ && progress_.reached >= *pause_at_;
}

void Delivery::MarkShort() {
  absl::MutexLock lock(mutex_);
  short_ = true;
}

Fate Delivery::fate() const {
  absl::MutexLock lock(mutex_);
  if (!short_) return {};
  return {progress_.state == State::kNotFinite ? Outcome::kNotFinite : Outcome::kPartial, why_};
}

}  // namespace gradwire::server
