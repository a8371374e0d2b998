// Tells the user, on std::clog, of things that went wrong in training without being errors.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "gradwire/training.h"

namespace gradwire::internal {

void Warn(std::string_view message);

// Warns of one worker's steps that were not taken as they were sent, without flooding the log.
class StepNotices {
 public:
  // Takes the result of a step that `worker` sent with this `weight`.
  void Note(std::string_view model, std::string_view worker, const StepResult& result,
            double weight);

 private:
  void NoteUncounted(std::string_view model, std::string_view worker, const StepResult& result);

  std::chrono::steady_clock::time_point quiet_until_;
  // The number of uncounted steps whose warning was suppressed since the last warning.
  uint64_t unreported_ = 0;
  // True once the user has been told why a counted step was not taken as it was sent.
  bool has_explained_ = false;
};

}  // namespace gradwire::internal
