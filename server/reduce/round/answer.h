// The types through which a Trainer or a Group answers the Step and AllReduce calls of a round.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/training.h"
#include "server/reduce/round/history.h"
#include "server/reduce/upload/upload_progress.h"
#include "server/runtime/download.h"
#include "server/runtime/future.h"
#include "server/runtime/request_log.h"

namespace gradwire::server {

// What the workers of a round agree on, if they step for themselves.
struct Agreement {
  uint64_t checksum = 0;
  Schedule schedule;
};

// The reply to a Step or an AllReduce. It may be delivered while the round is still being computed,
// so read `round` and FinalDisposition only after reading the last chunk of `tensors`.
struct Answer {
  Disposition disposition;
  RecordPtr round;
  // Set only for a Step.
  std::shared_ptr<const ModelInfo> model;
  std::optional<BundleView> tensors;
  std::shared_ptr<const UploadProgress> progress;
  // For an AllReduce, the round's step number, or 0 if the round has a tag.
  uint64_t step = 0;
  std::shared_ptr<const Agreement> agreement;
  // Set if the caller of a Step takes deltas. It starts DeltaLog::Since, for the version in
  // `tensors`.
  std::function<Future<absl::StatusOr<std::shared_ptr<SharedBundle>>>()> deltas;

  // Returns `disposition`, corrected if the upload ended early in a round with overlap.
  Disposition FinalDisposition() const {
    if (!progress || disposition.outcome != Outcome::kApplied) return disposition;
    const Disposition of_upload = progress->disposition();
    return of_upload.outcome == Outcome::kApplied ? disposition : of_upload;
  }
};

using AnswerFuture = Future<absl::StatusOr<Answer>>;

// A call that has yet to be answered.
struct Caller {
  Promise<absl::StatusOr<Answer>> promise;
  Reply reply = Reply::kWait;
  // The version on which the caller computed its gradients, if it named one.
  std::optional<Version> base;
  // The tensors of which the caller needs only the rows that have changed since `base`.
  std::vector<std::string> takes_rows;
  Disposition disposition;
  // With overlap, the upload progress of the caller's contribution.
  std::shared_ptr<const UploadProgress> progress;
  // True if the caller holds exactly `base`, and the reply may have deltas from it.
  bool takes_deltas = false;

  bool waits() const { return reply == Reply::kWait; }
};

// A counted request, remembered so that a repeat of it is not counted again.
struct Counted {
  Disposition disposition;
  uint64_t round = 0;
};

using CountedRequests = RequestLog<Counted>;

// This is enough for four full rounds of the largest size.
inline constexpr size_t kRememberedRequests = 16384;

}  // namespace gradwire::server
