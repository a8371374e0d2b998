#pragma once

#include <chrono>

#include "gradwire/model.h"

namespace gradwire::server {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

// The rules never read a clock: they are told the time. Timeouts use `steady`; records, `wall`.
struct Moment {
  Time steady;
  std::chrono::system_clock::time_point wall;

  static Moment Now() { return {Clock::now(), std::chrono::system_clock::now()}; }
};

inline Time After(Time start, Seconds delay) {
  return start + std::chrono::duration_cast<Clock::duration>(delay);
}

}  // namespace gradwire::server
