// How numbers and times are written in the answers to the page's polls.
#pragma once

#include <chrono>
#include <cmath>
#include <optional>

#include "gradwire/model.h"
#include "nlohmann/json.hpp"

namespace gradwire::dashboard {

using Json = nlohmann::json;

// JSON has no NaN or infinity, so those become the strings that JavaScript's Number() reads.
inline Json ToJson(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "NaN";
  return value > 0 ? "Infinity" : "-Infinity";
}

// A duration is in seconds, to the microsecond.
inline Json ToJson(Seconds time) { return std::round(time.count() * 1e6) / 1e6; }

// An instant is in seconds since 1970.
inline Json ToJson(std::chrono::system_clock::time_point time) {
  return ToJson(Seconds(time.time_since_epoch()));
}

inline Json ToJson(uint64_t count) { return count; }

template <typename T>
Json ToJson(const std::optional<T>& value) {
  return value ? ToJson(*value) : Json();
}

}  // namespace gradwire::dashboard
