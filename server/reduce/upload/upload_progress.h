// Tracks an upload in a round with overlap, where the arithmetic starts before the contributions
// have fully arrived.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/tensor/layout.h"
#include "gradwire/training.h"
#include "server/runtime/moment.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// What became of a contribution, and why if it was not counted.
struct Disposition {
  Outcome outcome = Outcome::kApplied;
  std::string reason;
};

// How much has arrived of a contribution that took its seat during its upload. The call that reads
// the upload updates this object, and the round watches it. Thread-safe.
class UploadProgress {
 public:
  // An upload is in progress (kUploading) until it completes (kWhole), reaches a non-finite value,
  // or is lost, as to a broken connection or a timeout.
  enum class State : uint8_t { kUploading, kWhole, kNotFinite, kLost };

  struct Status {
    // A position in the contribution's own layout. Everything before it is staged and finite.
    Position reached;
    State state = State::kUploading;
  };

  explicit UploadProgress(Time began) : began_(began) {}

  // Returns the time at which the request's header arrived.
  Time began() const { return began_; }
  Status status() const;
  Signal& changed() { return changed_; }

  // Records progress, unless the upload has already ended. `why` gives the reason for a state that
  // ends the upload early.
  void Update(Status status, std::string why = "");
  // Ends the upload as kLost, unless it has already ended.
  void Lose(std::string why);

  // The metrics that came with a provisional contribution's confirmation.
  void set_metrics(Metrics metrics);
  Metrics metrics() const;

  // Asks the server to stop reading the upload once it reaches `position`, so that slower uploads
  // get the bandwidth. Nullopt removes the limit.
  void PauseAt(std::optional<Position> position);
  // Returns true if reading should pause. In that case `resume` is called when it may continue.
  bool Paused(Waker resume);

  // Records that the round left this contribution out of some slices.
  void MarkPartial();
  // Returns the contribution's outcome, which is final once the round's result is complete.
  Disposition disposition() const;

 private:
  bool IsAhead() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Time began_;
  Signal changed_;
  mutable absl::Mutex mutex_;
  Status status_ ABSL_GUARDED_BY(mutex_);
  std::string why_ ABSL_GUARDED_BY(mutex_);
  Metrics metrics_ ABSL_GUARDED_BY(mutex_);
  std::optional<Position> pause_at_ ABSL_GUARDED_BY(mutex_);
  Waker resume_ ABSL_GUARDED_BY(mutex_);
  bool partial_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradwire::server
