// Receives a contribution's bytes from the RPC layer, and hands the contribution to its round.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/any_invocable.h"
#include "server/reduce/upload/contribution.h"

namespace gradwire::server {

// Stages a contribution as it arrives, by copying its still encoded bytes into reserved memory,
// unless the client has written them there itself. The contribution takes its seat in the round
// when the upload is complete or, with overlap, as soon as one slice's worth of elements has
// arrived.
class UploadStager {
 public:
  // Hands the contribution to its round. It is called at most once.
  using Seat = absl::AnyInvocable<void(Contribution)>;

  struct Overlap {
    uint64_t slice_elements;
    // The time at which the request's header arrived.
    Time began;
  };

  // Returns whether the round can use the contribution's data in one block, laid out as it is sent,
  // that the client is able to write to.
  static bool CanStageInPlace(const Contribution& contribution);

  // `contribution` must already have its layout and its memory reservation. `in_place` is the block
  // that the client writes to, or null if the stager must copy the data.
  UploadStager(Contribution contribution, Seat seat, std::optional<Overlap> overlap,
               const Buffer& in_place = nullptr);
  UploadStager(UploadStager&&) = default;
  // Marks the upload as lost if the contribution has been seated but its upload is unfinished.
  ~UploadStager();

  const Layout& layout() const { return *layout_; }
  bool overlaps() const { return overlap_.has_value(); }
  bool is_provisional() const { return contribution_.provisional; }

  // Copies a run of elements, and scans it for non-finite values while it is in the cache. `peak`
  // is the client's word for the largest magnitude in the run, which saves the scan. A scan would
  // prove no more, because a client can change its shared memory afterwards.
  void Stage(const Run& run, std::optional<double> peak = std::nullopt);
  // Call after each chunk but the last. With overlap, it reports the progress to the round.
  void Report() { Report(/*whole=*/false); }
  // Returns true if reading should pause because this upload is far ahead of the slowest one. In
  // that case `resume` is called when it may continue.
  bool Paused(Waker resume) { return progress_ && progress_->Paused(std::move(resume)); }
  // Call after the last chunk. It seats the contribution, if that has not happened yet. It
  // fails if the rows of a sparse tensor have wrong indices.
  absl::Status Finish();
  // Takes the place of Finish for a provisional contribution, once its sender has confirmed it.
  // Call Report after the last chunk too.
  absl::Status Confirm(Metrics metrics);

 private:
  void Report(bool whole);
  void PlaceInBlock(const Buffer& block);
  void AllocateStaging();
  void SeatEarly(Time began);
  // Returns why these values cannot be used, or "" if they can. Also updates the peak magnitude.
  std::string FaultIn(size_t tensor, const std::byte* wire, uint64_t elements);

  Contribution contribution_;
  std::shared_ptr<const Layout> layout_ = contribution_.sent.layout;
  Seat seat_;
  std::optional<Overlap> overlap_;
  // The end of the staged data, or the position of the first unusable value.
  Position reached_;
  uint64_t elements_ = 0;
  std::shared_ptr<UploadProgress> progress_;
};

}  // namespace gradwire::server
