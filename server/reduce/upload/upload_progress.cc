#include "server/reduce/upload/upload_progress.h"

#include <algorithm>
#include <utility>

namespace gradwire::server {

UploadProgress::Status UploadProgress::status() const {
  absl::MutexLock lock(mutex_);
  return status_;
}

void UploadProgress::Update(Status status, std::string why) {
  {
    absl::MutexLock lock(mutex_);
    if (status_.state != State::kUploading) return;
    status_ = {std::max(status_.reached, status.reached), status.state};
    why_ = std::move(why);
  }
  changed_.Raise();
}

void UploadProgress::Lose(std::string why) { Update({.state = State::kLost}, std::move(why)); }

void UploadProgress::set_metrics(Metrics metrics) {
  absl::MutexLock lock(mutex_);
  metrics_ = std::move(metrics);
}

Metrics UploadProgress::metrics() const {
  absl::MutexLock lock(mutex_);
  return metrics_;
}

void UploadProgress::PauseAt(std::optional<Position> position) {
  absl::MutexLock lock(mutex_);
  pause_at_ = position;
  if (resume_ && !IsAhead()) std::exchange(resume_, nullptr)();
}

bool UploadProgress::Paused(Waker resume) {
  absl::MutexLock lock(mutex_);
  if (!IsAhead()) return false;
  resume_ = std::move(resume);
  return true;
}

bool UploadProgress::IsAhead() const {
  return status_.state == State::kUploading && pause_at_ && status_.reached >= *pause_at_;
}

void UploadProgress::MarkPartial() {
  absl::MutexLock lock(mutex_);
  partial_ = true;
}

Disposition UploadProgress::disposition() const {
  absl::MutexLock lock(mutex_);
  if (!partial_) return {};
  return {status_.state == State::kNotFinite ? Outcome::kNotFinite : Outcome::kPartial, why_};
}

}  // namespace gradwire::server
