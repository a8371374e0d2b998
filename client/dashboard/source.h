// The dashboard's connection to one server. Each shard has its own, so that the page goes on with
// the others while one is away.
#pragma once

#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "gradwire/client.h"

namespace gradwire::dashboard {

// What a server answered to a request for its status.
struct Reading {
  std::string address;
  // DEADLINE_EXCEEDED means that the server has not answered yet.
  absl::StatusOr<ServerStatus> status;
  // For further calls. It is set whenever `status` is OK.
  std::optional<Client> client;
};

// Asks one server for its status, on another thread. A server that hangs therefore holds up no poll
// for long, and has only one request open. Thread-safe.
class Source {
 public:
  Source(std::string address, ClientOptions options)
      : address_(std::move(address)), options_(std::move(options)) {}

  // Starts a request, unless the last one is still open or has a recent answer that nobody has
  // read.
  void Ask();
  // Waits briefly for the request that Ask started. If that stays open, returns the last failure.
  Reading Read();
  // Waits until the request has ended, and returns how it did.
  absl::Status AwaitOutcome();

 private:
  using Clock = std::chrono::steady_clock;
  struct Answer {
    Reading reading;
    Clock::time_point time;
  };

  // Connects, if that has not been done yet, and gets the status.
  Answer Fetch();

  const std::string address_;
  const ClientOptions options_;
  // Only Fetch uses this, and only one Fetch runs at a time.
  std::optional<Client> client_;
  absl::Mutex mutex_;
  Clock::time_point asked_at_ ABSL_GUARDED_BY(mutex_);
  bool was_read_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status last_outcome_ ABSL_GUARDED_BY(mutex_);
  // This is last, because its destructor waits for Fetch.
  std::shared_future<Answer> request_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::dashboard
