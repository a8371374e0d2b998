// The settings and results of training. Workers send contributions, such as gradients, to a round.
// When the round has enough of them it closes, and the server combines them and steps the
// optimizer. The types mirror the messages in protos/gradwire/v1/reduce.proto.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "gradwire/model.h"

namespace gradwire {

// The optimizer algorithms. Each field has the same meaning and default as in torch.optim.
struct Sgd {
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;

  bool operator==(const Sgd&) const = default;
};

struct Adam {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool amsgrad = false;

  bool operator==(const Adam&) const = default;
};

struct AdamW {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  bool amsgrad = false;

  bool operator==(const AdamW&) const = default;
};

struct RmsProp {
  double alpha = 0.99;
  double eps = 1e-8;
  double momentum = 0;
  bool centered = false;

  bool operator==(const RmsProp&) const = default;
};

struct Adagrad {
  double lr_decay = 0;
  double initial_accumulator_value = 0;
  double eps = 1e-10;

  bool operator==(const Adagrad&) const = default;
};

using Algorithm = std::variant<Sgd, Adam, AdamW, RmsProp, Adagrad>;

// A set of tensors that share optimizer settings, like a parameter group in torch.optim. The
// optimizer updates only tensors that belong to a group.
struct ParameterGroup {
  std::vector<std::string> names;
  // If true, the group also holds every float tensor that is not a buffer and that no other group
  // names. At most one group may set this.
  bool all_remaining = false;
  Algorithm algorithm;
  // Required.
  std::optional<double> learning_rate;
  // Defaults to 0.01 for AdamW, and to 0 for the other algorithms.
  std::optional<double> weight_decay;
  bool maximize = false;

  double WeightDecayOrDefault() const {
    return weight_decay.value_or(std::holds_alternative<AdamW>(algorithm) ? 0.01 : 0);
  }
  bool operator==(const ParameterGroup&) const = default;
};

// How a round combines the contributions' values of one element. The numeric values match Combine
// in reduce.proto, which gives the details.
enum class Combine : uint8_t { kMean, kMedian, kTrimmedMean };

// Returns the name that the Python client uses, such as "trimmed_mean". Returns an empty string for
// a value that is not a Combine.
constexpr std::string_view NameOf(Combine combine) {
  constexpr std::array kNames = {"mean", "median", "trimmed_mean"};
  const auto index = static_cast<size_t>(combine);
  return index < kNames.size() ? kNames[index] : "";
}

// Decides when a round closes, and how its contributions are combined.
struct RoundPolicy {
  // The number of contributions that closes a round. The Python client calls it `workers`. 0 makes
  // rounds elastic: a round waits for every member, that is, every worker that has joined.
  uint32_t size = 0;
  // The fewest contributions with which a round may close, either at `timeout` or once every member
  // has contributed. 0 means `size`, or 1 for an elastic round.
  uint32_t min_size = 0;
  // How long a round waits after its first contribution. If the round has fewer than `min_size`
  // contributions by then, the callers that wait for it fail with Reason::kRoundTimedOut.
  Seconds timeout = std::chrono::minutes(10);
  // Sum the weighted contributions instead of averaging them.
  bool sum = false;
  // If true, the server sends the result slice by slice while contributions are still being
  // uploaded. A worker that is lost during its upload then counts in the slices that it delivered.
  bool overlap = false;
  Combine combine = Combine::kMean;
  // A contribution whose norm is larger is scaled down to this norm. 0 means no bound.
  double max_norm = 0;
  // A contribution that claims a larger weight counts with this one. 0 means no bound.
  double max_weight = 0;

  bool operator==(const RoundPolicy&) const = default;
};

// A model's training settings.
struct Training {
  std::vector<ParameterGroup> groups;
  RoundPolicy round;
  // How many versions a gradient may be behind the model. If unset, the limit is 0 for a caller
  // that waits for a round of more than one contribution, and there is no limit otherwise.
  std::optional<uint64_t> max_staleness;
  // Clips the combined gradient to this norm, like torch.nn.utils.clip_grad_norm_. 0 disables
  // clipping.
  double clip_norm = 0;
  // Training ends after this many steps. 0 means no limit.
  uint64_t max_steps = 0;
  // If not empty, the name of an optimizer that each worker runs for itself. `groups` is then
  // empty.
  std::string worker_optimizer;
  // If true, a step publishes only its largest changes, and later steps publish the others. An
  // optimizer with Encoding::kTopK sets this.
  bool sparse_steps = false;
  // If more than 1, the parameters are divided into this many fragments, which take turns in the
  // rounds. See gradwire/local_steps.h.
  uint32_t fragments = 0;

  bool steps_on_workers() const { return !worker_optimizer.empty(); }
  bool operator==(const Training&) const = default;
};

// The server's answer to a request that configures a model for training.
struct ConfigureResult {
  ModelInfo model;
  // The settings in force. If the model was already configured, these are the existing settings,
  // unless the request replaced them.
  Training training;
};

// Named numbers that a worker reports with a contribution, such as loss or reward.
using Metrics = std::map<std::string, double>;

// Whether a step waits for its round, and which weights it receives.
enum class Reply : uint8_t {
  kWait,    // Wait for the round to close, and receive the resulting weights.
  kLatest,  // Do not wait, and receive the newest weights.
  kNone,    // Do not wait, and receive no weights.
};

// What became of a contribution. The numeric values match Outcome in reduce.proto, which gives the
// details.
enum class Outcome : uint8_t {
  // Included in the round's result.
  kApplied = 1,
  // Held for a round that is still open.
  kAccepted,
  // Not counted, usually because it was computed on a version that is too old.
  kStale,
  // Not counted, because it holds a NaN or an infinity outside its buffers.
  kNotFinite,
  // Not counted, because training has reached `max_steps`.
  kFinished,
  // Not counted, because its round had closed or held an earlier contribution from this worker.
  kLate,
  // The round closed and changed nothing, because its total weight was 0 or its result was not
  // finite.
  kSkipped,
  // Counted only in some slices (with `overlap`), or only on some shards.
  kPartial,
};

// Returns the name that the Python client and the server's metrics use, such as "not_finite".
// Returns an empty string for a value that is not an Outcome.
constexpr std::string_view NameOf(Outcome outcome) {
  constexpr std::array kNames = {"applied",  "accepted", "stale",   "not_finite",
                                 "finished", "late",     "skipped", "partial"};
  const size_t index = static_cast<size_t>(outcome) - 1;
  return index < kNames.size() ? kNames[index] : "";
}

// The record of one closed round, as kept in a model's history.
struct RoundRecord {
  uint64_t number = 0;
  std::chrono::system_clock::time_point closed_at;
  Seconds duration{};
  std::vector<std::string> workers;
  double total_weight = 0;
  // Each metric's weighted mean over the workers that reported it.
  Metrics metrics;
  // The norm of the combined gradient before clipping. Unset if nothing was stepped.
  std::optional<double> gradient_norm;
  // True if the server was short of memory, and so summed the contributions as they arrived instead
  // of in the order of the workers' names.
  bool summed_on_arrival = false;
  // The subset of `workers` whose contributions were counted only in some slices or on some shards.
  std::vector<std::string> partial_workers;
  // For each of `workers`: the weight with which its contribution counted, and its norm as sent.
  std::vector<double> weights;
  std::vector<double> norms;
  // The subset of `workers` whose norm or weight is far above the others'.
  std::vector<std::string> outliers;
};

// The result of one worker's training step.
struct StepResult {
  Outcome outcome = Outcome::kApplied;
  // Why the contribution was not counted, or not at its own learning rate.
  std::string reason;
  ModelInfo model;
  // The round that took the contribution. `round.number` is 0 if the contribution has not been part
  // of a closed round.
  RoundRecord round;

  bool applied() const { return outcome == Outcome::kApplied; }
};

// The result of one worker's all-reduce. The fields have the same meanings as in StepResult.
struct AllReduceResult {
  Outcome outcome = Outcome::kApplied;
  std::string reason;
  RoundRecord round;

  bool applied() const { return outcome == Outcome::kApplied; }
};

}  // namespace gradwire
