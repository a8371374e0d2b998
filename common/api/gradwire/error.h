// Gradwire reports errors as absl::Status values that carry a stable Reason beside the code and the
// message. To handle a particular error, compare ReasonOf(status), never the message's text.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace gradwire {

// The cause of an error. docs/protocol.md says what each reason means and which may be retried.
enum class Reason : uint8_t {
  kInvalidRequest,
  kInvalidName,
  kInvalidTensor,
  kTensorMismatch,
  kIncompleteUpload,
  kNotEncodable,
  kUnknownField,
  kModelNotFound,
  kTensorNotFound,
  kVersionNotKept,
  kNotConfigured,
  kSettingsConflict,
  kModelReplaced,
  kResultGone,
  kSeatTaken,
  kRoundTimedOut,
  kTakenOver,
  kReaderTooSlow,
  kIdle,
  kTooLarge,
  kLimitExceeded,
  kMemoryFull,
  kDeviceFull,
  kTooManyStreams,
  kShuttingDown,
  kTableNotFound,
  kTableFull,
  kTooFewRows,
  kLeaseExpired,
  kNoStateFolder,
  kNotSaved,
  kBadToken,
  kReadOnly,
  kWrongShard,
  kShardsDiffer,
  kTooOld,
  kBusy,
  kNoSession,
  kSharesGone,
  kDeltaMismatch,
  kWithdrawn,
  kEvicted,
  kOutOfScope,
  kInternal,  // Must stay last. Only the names of the reasons are stable, not their numbers.
};

// Returns the name that the `gradwire-reason` gRPC trailer uses, such as "MODEL_NOT_FOUND".
std::string_view NameOf(Reason reason);
// The inverse of NameOf. Returns nullopt for an unknown name.
std::optional<Reason> ParseReason(std::string_view name);

// Returns nullopt if `status` is OK or carries no reason. Errors that gRPC itself raises, such as a
// lost connection, carry none.
std::optional<Reason> ReasonOf(const absl::Status& status);

// Returns an error that carries `reason`. The reason determines the status code.
absl::Status MakeError(Reason reason, std::string_view message);

// Like MakeError, but concatenates `parts` into the message with absl::StrCat.
template <typename... Parts>
absl::Status Error(Reason reason, const Parts&... parts) {
  return MakeError(reason, absl::StrCat(parts...));
}

}  // namespace gradwire
