// The types in which a server reports what the workers of a model or a group have done lately. They
// mirror the messages in protos/gradwire/v1/admin.proto, which gives the details.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradwire/training.h"

namespace gradwire {

// The numeric values match WorkerEventKind in admin.proto.
enum class WorkerEventKind : uint8_t {
  kJoined = 1,
  // The worker left, or its connection was lost.
  kLeft,
  // A contribution got its outcome.
  kContributed,
  // A round waited for this member, and closed or timed out without it.
  kMissed,
  // The worker waited in a round that timed out, so that nothing was applied.
  kTimedOut,
};

// Returns the name that the Python client uses, such as "timed_out". Returns an empty string for a
// value that is not a WorkerEventKind.
constexpr std::string_view NameOf(WorkerEventKind kind) {
  constexpr std::array kNames = {"joined", "left", "contributed", "missed", "timed_out"};
  const size_t index = static_cast<size_t>(kind) - 1;
  return index < kNames.size() ? kNames[index] : "";
}

// Something that a worker did, or failed to do.
struct WorkerEvent {
  // Rises with each event, though not by 1, and keeps rising after a restart of the server.
  uint64_t sequence = 0;
  std::chrono::system_clock::time_point time;
  std::string worker;
  WorkerEventKind kind = WorkerEventKind::kContributed;
  // The round's number or, if it did not close, the number of the next round to close. 0 for a join
  // or a leave.
  uint64_t round = 0;
  // Set only for a contribution.
  std::optional<Outcome> outcome;
  // How long the round had been waiting for the worker. Unset if the round has one seat, or if the
  // worker did not wait for it.
  std::optional<Seconds> lateness;
  // How many versions the gradient was behind the model.
  std::optional<uint64_t> staleness;
};

// A client that pulls a model and does not train it, such as an actor or an evaluator.
struct ModelReader {
  std::string worker;
  // The number of the version that its last pull left it with.
  uint64_t version = 0;
  std::chrono::system_clock::time_point pulled_at;
};

// What the workers of a model or a group have done lately.
struct Activity {
  // The server's clock, against which the other times can be measured.
  std::chrono::system_clock::time_point time;
  std::vector<WorkerEvent> events;
  // Only a model has readers.
  std::vector<ModelReader> readers;
  // Only a group's rounds are here. Client::History returns a model's.
  std::vector<RoundRecord> rounds;
};

}  // namespace gradwire
