// Optimizers and rounds. protos/gradwire/v1/reduce.proto explains each field.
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

// Each has the meaning and the defaults of its namesake in torch.optim.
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

struct ParameterGroup {
  std::vector<std::string> names;
  // Also holds every float tensor that is no buffer and that no other group names.
  bool all_remaining = false;
  Algorithm algorithm;
  // Required.
  std::optional<double> learning_rate;
  // Unset: 0.01 for AdamW, 0 for the others.
  std::optional<double> weight_decay;
  bool maximize = false;

  double WeightDecayOrDefault() const {
    return weight_decay.value_or(std::holds_alternative<AdamW>(algorithm) ? 0.01 : 0);
  }
  bool operator==(const ParameterGroup&) const = default;
};

// When a round closes.
struct RoundPolicy {
  // Seats that close a round when filled: Python's `workers`. 0: elastic, one for each member.
  uint32_t size = 0;
  // The fewest that may close it, at `timeout` or when every member is in. 0: `size`, or 1.
  uint32_t min_size = 0;
  Seconds timeout = std::chrono::minutes(10);
  // Sum the weighted contributions instead of averaging them.
  bool sum = false;
  // Results come down while contributions still go up. A worker that is lost during its upload
  // then counts in the slices that it delivered.
  bool overlap = false;

  bool operator==(const RoundPolicy&) const = default;
};

struct Training {
  std::vector<ParameterGroup> groups;
  RoundPolicy round;
  // Unset: 0 for a caller who waits for a round of more than one seat, any number otherwise.
  std::optional<uint64_t> max_staleness;
  // 0: off.
  double clip_norm = 0;
  // 0: never.
  uint64_t max_steps = 0;

  bool operator==(const Training&) const = default;
};

struct ConfigureResult {
  ModelInfo model;
  // The settings in force, which are an earlier worker's unless they were replaced.
  Training training;
};

using Metrics = std::map<std::string, double>;

enum class Reply : uint8_t {
  kWait,    // Wait for the round and take its weights.
  kLatest,  // Do not wait: take the newest weights.
  kNone,    // Do not wait, and take no weights.
};

// The numbers are those of the protocol.
enum class Outcome : uint8_t {
  kApplied = 1,
  kAccepted,
  kStale,
  kNotFinite,
  kFinished,
  kLate,
  kSkipped,
  kPartial,
};

// As in Python and the metrics, such as "not_finite". Empty for a number that is no outcome.
constexpr std::string_view NameOf(Outcome outcome) {
  constexpr std::array kNames = {"applied",  "accepted", "stale",   "not_finite",
                                 "finished", "late",     "skipped", "partial"};
  const size_t index = static_cast<size_t>(outcome) - 1;
  return index < kNames.size() ? kNames[index] : "";
}

struct RoundRecord {
  uint64_t number = 0;
  std::chrono::system_clock::time_point closed_at;
  Seconds duration{};
  std::vector<std::string> workers;
  double total_weight = 0;
  Metrics metrics;
  std::optional<double> gradient_norm;
  bool summed_on_arrival = false;
  // Those of `workers` who count in some slices or shards only.
  std::vector<std::string> partial_workers;
};

struct StepResult {
  Outcome outcome = Outcome::kApplied;
  // Why the contribution was not counted.
  std::string reason;
  ModelInfo model;
  // Number 0 when the contribution has been in no closed round.
  RoundRecord round;

  bool applied() const { return outcome == Outcome::kApplied; }
};

struct AllReduceResult {
  Outcome outcome = Outcome::kApplied;
  std::string reason;
  RoundRecord round;

  bool applied() const { return outcome == Outcome::kApplied; }
};

}  // namespace gradwire
