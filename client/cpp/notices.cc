#include "client/cpp/notices.h"

#include <algorithm>
#include <iostream>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"

namespace gradwire::internal {
namespace {

// The minimum time between two warnings that a worker's step was not counted.
constexpr std::chrono::seconds kQuiet{30};

}  // namespace

void Warn(std::string_view message) { std::clog << absl::StrCat("gradwire: ", message, "\n"); }

void StepNotices::Note(std::string_view model, std::string_view worker, const StepResult& result,
                       double weight) {
  const bool as_asked = result.applied() || result.outcome == Outcome::kAccepted ||
                        (weight == 0 && result.outcome == Outcome::kSkipped);
  if (!as_asked) NoteUncounted(model, worker, result);
  if (result.applied() && !result.reason.empty() && !std::exchange(has_explained_, true))
    Warn(absl::StrCat("in model ", Quoted(model), ", ", result.reason));
}

void StepNotices::NoteUncounted(std::string_view model, std::string_view worker,
                                const StepResult& result) {
  const auto now = std::chrono::steady_clock::now();
  if (now < quiet_until_) {
    ++unreported_;
    return;
  }
  const bool in_part = result.outcome == Outcome::kPartial ||
                       std::ranges::count(result.round.partial_workers, worker) > 0;
  const std::string others =
      absl::StrCat(" Nor were ", unreported_, " more since the last such message.");
  Warn(absl::StrCat("a step of model ", Quoted(model), " was not counted",
                    in_part ? " in full (" : " (", NameOf(result.outcome), "): ", result.reason,
                    ".", unreported_ > 0 ? others : ""));
  quiet_until_ = now + kQuiet;
  unreported_ = 0;
}

}  // namespace gradwire::internal
