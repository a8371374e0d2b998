#include "client/dashboard/source.h"

namespace gradwire::dashboard {
namespace {

// How long after a request began a poll goes on without its answer. A server that failed last time
// gets less, so that it does not slow the news of the other shards.
constexpr std::chrono::milliseconds kPatience{3000};
constexpr std::chrono::milliseconds kPatienceAfterFailure{250};
constexpr std::chrono::seconds kAnswerIsRecentFor{3};

}  // namespace

void Source::Ask() {
  absl::MutexLock lock(mutex_);
  if (request_.valid()) {
    if (request_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    const Answer& answer = request_.get();
    last_outcome_ = answer.reading.status.status();
    if (!was_read_ && Clock::now() - answer.time < kAnswerIsRecentFor) return;
  }
  asked_at_ = Clock::now();
  was_read_ = false;
  request_ = std::async(std::launch::async, [this] { return Fetch(); });
}

Reading Source::Read() {
  absl::ReleasableMutexLock lock(mutex_);
  const std::shared_future<Answer> request = request_;
  const absl::Status last_outcome = last_outcome_;
  const auto deadline = asked_at_ + (last_outcome.ok() ? kPatience : kPatienceAfterFailure);
  lock.Release();
  if (request.wait_until(deadline) != std::future_status::ready)
    return {address_, last_outcome.ok() ? absl::DeadlineExceededError("") : last_outcome};
  absl::MutexLock relock(mutex_);
  was_read_ = true;
  return request.get().reading;
}

absl::Status Source::AwaitOutcome() {
  absl::MutexLock lock(mutex_);
  was_read_ = true;
  return request_.get().reading.status.status();
}

Source::Answer Source::Fetch() {
  if (!client_) {
    absl::StatusOr<Client> client = Connect(address_, options_);
    if (!client.ok()) return {{address_, client.status()}, Clock::now()};
    client_ = *std::move(client);
  }
  absl::StatusOr<ServerStatus> status = client_->GetStatus();
  // The client's own message is about its retries, which mean nothing to the page's reader.
  if (absl::IsUnavailable(status.status())) status = absl::UnavailableError("");
  return {{address_, std::move(status), client_}, Clock::now()};
}

}  // namespace gradwire::dashboard
