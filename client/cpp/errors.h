// Helpers for the errors that the client itself makes.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "gradwire/error.h"

namespace gradwire::internal {

// Returns the error for a call that ended with OK before its last message. It is worth retrying.
inline absl::Status EndedEarly() {
  return absl::UnavailableError("the server ended the call early");
}

// Returns an error that has the code and the reason of `failure`, and another message.
inline absl::Status Reworded(const absl::Status& failure, std::string_view message) {
  const std::optional<Reason> reason = ReasonOf(failure);
  return reason ? MakeError(*reason, message) : absl::Status(failure.code(), message);
}

}  // namespace gradwire::internal
