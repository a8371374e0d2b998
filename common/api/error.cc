#include "gradwire/error.h"

#include <array>

#include "absl/strings/cord.h"

namespace gradwire {
namespace {

constexpr std::string_view kPayloadKey = "gradwire/reason";

struct Entry {
  Reason reason;
  std::string_view name;
  absl::StatusCode code;
};

using Code = absl::StatusCode;
constexpr auto kEntries = std::to_array<Entry>({
    {Reason::kInvalidRequest, "INVALID_REQUEST", Code::kInvalidArgument},
    {Reason::kInvalidName, "INVALID_NAME", Code::kInvalidArgument},
    {Reason::kInvalidTensor, "INVALID_TENSOR", Code::kInvalidArgument},
    {Reason::kTensorMismatch, "TENSOR_MISMATCH", Code::kInvalidArgument},
    {Reason::kIncompleteUpload, "INCOMPLETE_UPLOAD", Code::kInvalidArgument},
    {Reason::kNotEncodable, "NOT_ENCODABLE", Code::kOutOfRange},
    {Reason::kUnknownField, "UNKNOWN_FIELD", Code::kUnimplemented},
    {Reason::kModelNotFound, "MODEL_NOT_FOUND", Code::kNotFound},
    {Reason::kTensorNotFound, "TENSOR_NOT_FOUND", Code::kNotFound},
    {Reason::kVersionNotKept, "VERSION_NOT_KEPT", Code::kNotFound},
    {Reason::kNotConfigured, "NOT_CONFIGURED", Code::kFailedPrecondition},
    {Reason::kSettingsConflict, "SETTINGS_CONFLICT", Code::kFailedPrecondition},
    {Reason::kModelReplaced, "MODEL_REPLACED", Code::kFailedPrecondition},
    {Reason::kResultGone, "RESULT_GONE", Code::kFailedPrecondition},
    {Reason::kSeatTaken, "SEAT_TAKEN", Code::kAlreadyExists},
    {Reason::kRoundTimedOut, "ROUND_TIMED_OUT", Code::kAborted},
    {Reason::kTakenOver, "TAKEN_OVER", Code::kAborted},
    {Reason::kReaderTooSlow, "READER_TOO_SLOW", Code::kAborted},
    {Reason::kIdle, "IDLE", Code::kDeadlineExceeded},
    {Reason::kTooLarge, "TOO_LARGE", Code::kResourceExhausted},
    {Reason::kLimitExceeded, "LIMIT_EXCEEDED", Code::kResourceExhausted},
    {Reason::kMemoryFull, "MEMORY_FULL", Code::kResourceExhausted},
    {Reason::kDeviceFull, "DEVICE_FULL", Code::kResourceExhausted},
    {Reason::kTooManyStreams, "TOO_MANY_STREAMS", Code::kResourceExhausted},
    {Reason::kShuttingDown, "SHUTTING_DOWN", Code::kUnavailable},
    {Reason::kTableNotFound, "TABLE_NOT_FOUND", Code::kNotFound},
    {Reason::kTableFull, "TABLE_FULL", Code::kResourceExhausted},
    {Reason::kTooFewRows, "TOO_FEW_ROWS", Code::kFailedPrecondition},
    {Reason::kLeaseExpired, "LEASE_EXPIRED", Code::kAborted},
    {Reason::kNoStateFolder, "NO_STATE_FOLDER", Code::kFailedPrecondition},
    {Reason::kNotSaved, "NOT_SAVED", Code::kResourceExhausted},
    {Reason::kBadToken, "BAD_TOKEN", Code::kUnauthenticated},
    {Reason::kReadOnly, "READ_ONLY", Code::kPermissionDenied},
    {Reason::kWrongShard, "WRONG_SHARD", Code::kFailedPrecondition},
    {Reason::kShardsDiffer, "SHARDS_DIFFER", Code::kAborted},
    {Reason::kTooOld, "TOO_OLD", Code::kFailedPrecondition},
    {Reason::kBusy, "BUSY", Code::kUnavailable},
    {Reason::kNoSession, "NO_SESSION", Code::kUnavailable},
    {Reason::kSharesGone, "SHARES_GONE", Code::kFailedPrecondition},
    {Reason::kDeltaMismatch, "DELTA_MISMATCH", Code::kFailedPrecondition},
    {Reason::kWithdrawn, "WITHDRAWN", Code::kAborted},
    {Reason::kEvicted, "EVICTED", Code::kPermissionDenied},
    {Reason::kOutOfScope, "OUT_OF_SCOPE", Code::kPermissionDenied},
    {Reason::kInternal, "INTERNAL", Code::kInternal},
});

constexpr bool IndexedByReason() {
  for (size_t i = 0; i < kEntries.size(); ++i) {
    if (static_cast<size_t>(kEntries[i].reason) != i) return false;
  }
  return kEntries.back().reason == Reason::kInternal;
}
static_assert(IndexedByReason());

}  // namespace

std::string_view NameOf(Reason reason) { return kEntries.at(static_cast<size_t>(reason)).name; }

std::optional<Reason> ParseReason(std::string_view name) {
  for (const Entry& entry : kEntries) {
    if (entry.name == name) return entry.reason;
  }
  return std::nullopt;
}

std::optional<Reason> ReasonOf(const absl::Status& status) {
  const std::optional<absl::Cord> name = status.GetPayload(kPayloadKey);
  return name ? ParseReason(std::string(*name)) : std::nullopt;
}

absl::Status MakeError(Reason reason, std::string_view message) {
  absl::Status status(kEntries.at(static_cast<size_t>(reason)).code, message);
  status.SetPayload(kPayloadKey, absl::Cord(NameOf(reason)));
  return status;
}

}  // namespace gradwire
