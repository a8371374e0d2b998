// The request and result of Trainer::SetState, which sets weights and optimizer state together, as
// when a run resumes from a file. The Restore message in reduce.proto explains each field.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradwire/model.h"
#include "server/runtime/request_log.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// Where the requesting worker stands in the run. The values match Phase in reduce.proto.
enum class Phase : uint8_t { kTraining, kStarting, kLeaving };

// The parameters of a SetOptimizerState call.
struct RestoreOrder {
  std::optional<Version> expected;
  std::string worker;
  Phase phase = Phase::kTraining;
  RequestId request;
  bool keep_state = false;
  bool whole = false;
  std::optional<uint64_t> steps;
  Schedule schedule;
  Metadata metadata;
  uint64_t refreshes = 0;
};

struct RestoreResult : PushResult {
  // True if a starting or leaving worker was refused because another member is training.
  bool others_training = false;
};

absl::Status CheckRestore(const RestoreOrder& order);

struct StateAndValues {
  Bundle state;
  // The model's tensors, under their own names, without the "value/" prefix.
  Bundle values;
};

// A bundle of optimizer state can also carry the model's tensors, named "value/NAME". SplitValues
// separates the two kinds, and AppendValues combines them.
absl::StatusOr<StateAndValues> SplitValues(const Bundle& sent);
absl::StatusOr<Bundle> AppendValues(Bundle state, const Bundle& values);

}  // namespace gradwire::server
