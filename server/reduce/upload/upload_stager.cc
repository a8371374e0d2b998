#include "server/reduce/upload/upload_stager.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/codec.h"
#include "server/reduce/aggregator.h"
#include "server/reduce/upload/topk_rows.h"

namespace gradwire::server {

namespace {

// The round reads elements at their natural alignment, but blocks at any.
bool IsAligned(const Layout::Entry& entry, uint64_t offset) {
  const Format format = entry.format();
  return format.has_blocks() || offset % format.unit_bytes() == 0;
}

// Writes and rows are staged on their own, because they outlive the contribution's other tensors.
// GetWrites also sends writes to other workers, and indices must not change once they are checked.
bool IsStagedApart(const Contribution& contribution, size_t tensor) {
  const Layout& sent = *contribution.sent.layout;
  return sent[tensor].is_sparse() || sent.HoldsIndices(tensor) ||
         (contribution.result_layout && IsWrite(sent[tensor].spec, *contribution.result_layout));
}

}  // namespace

bool UploadStager::CanStageInPlace(const Contribution& contribution) {
  const Layout& layout = *contribution.sent.layout;
  uint64_t offset = 0;
  uint64_t misaligned_bytes = 0;
  for (size_t i = 0; i < layout.size(); ++i) {
    const Layout::Entry& entry = layout[i];
    if (IsStagedApart(contribution, i)) return false;
    if (!IsAligned(entry, offset)) misaligned_bytes += entry.wire_bytes();
    offset += entry.wire_bytes();
  }
  // A few small tensors, such as batch-norm counters, can be copied within the reservation.
  return contribution.counts() && misaligned_bytes <= layout.footprint() / 4;
}

UploadStager::UploadStager(Contribution contribution, Seat seat, std::optional<Overlap> overlap,
                           const Buffer& in_place)
    : contribution_(std::move(contribution)), seat_(std::move(seat)), overlap_(overlap) {
  contribution_.sent.tensors.resize(layout_->size());
  if (in_place) {
    PlaceInBlock(in_place);
  } else if (contribution_.counts()) {
    AllocateStaging();
  }
}

void UploadStager::PlaceInBlock(const Buffer& block) {
  uint64_t offset = 0;
  for (size_t i = 0; i < layout_->size(); ++i) {
    const Layout::Entry& entry = (*layout_)[i];
    contribution_.sent.tensors[i] = IsAligned(entry, offset)
                                        ? Buffer(block, block.get() + offset)
                                        : contribution_.reservation.Allocate(entry.wire_bytes());
    offset += entry.wire_bytes();
  }
}

void UploadStager::AllocateStaging() {
  // The padding to whole cache lines fits in the reservation's allowance for each tensor.
  const auto room_for = [](const Layout::Entry& entry) {
    return (entry.wire_bytes() + 63) / 64 * 64;
  };
  uint64_t bytes = 0;
  for (size_t i = 0; i < layout_->size(); ++i)
    bytes += IsStagedApart(contribution_, i) ? 0 : room_for((*layout_)[i]);
  const Buffer block = contribution_.reservation.Allocate(bytes);
  std::byte* next = block.get();
  for (size_t i = 0; i < layout_->size(); ++i) {
    const Layout::Entry& entry = (*layout_)[i];
    contribution_.sent.tensors[i] =
        IsStagedApart(contribution_, i)
            ? contribution_.reservation.Allocate(entry.wire_bytes())
            : Buffer(block, std::exchange(next, next + room_for(entry)));
  }
}

UploadStager::~UploadStager() {
  if (progress_) progress_->Lose("its upload was interrupted");
}

void UploadStager::Stage(const Run& run, std::optional<double> peak) {
  if (!contribution_.counts()) return;
  const Format format = (*layout_)[run.tensor].format();
  std::byte* place = contribution_.sent.tensors[run.tensor].get() + format.Bytes(run.first_element);
  if (place != run.wire)
    Copy(run.wire, format.Bytes(run.elements), place, StoreFor(layout_->wire_bytes()));
  if (peak && *peak <= std::numeric_limits<float>::max()) {
    contribution_.peak = std::max(contribution_.peak, *peak);
  } else {
    contribution_.fault = FaultIn(run.tensor, run.wire, run.elements);
  }
  uint64_t sound = run.elements;
  if (!contribution_.fault.empty()) {
    // Find the exact encoding unit that holds the bad value, so that which slices are counted does
    // not depend on where gRPC split the bytes.
    const uint64_t unit = format.unit_elements();
    sound = 0;
    while (sound + unit < run.elements &&
           FaultIn(run.tensor, run.wire + format.Bytes(sound), unit).empty()) {
      sound += unit;
    }
  }
  reached_ = {run.tensor, run.first_element + sound};
  elements_ += sound;
}

absl::Status UploadStager::Finish() {
  GW_RETURN_IF_ERROR(contribution_.CheckIndices());
  GW_RETURN_IF_ERROR(UnpackTopK(contribution_));
  if (progress_ || !contribution_.fault.empty()) Report(/*whole=*/true);
  if (!progress_) seat_(std::move(contribution_));
  contribution_.DropTensors();
  seat_ = nullptr;
  return absl::OkStatus();
}

absl::Status UploadStager::Confirm(Metrics metrics) {
  contribution_.who.metrics = metrics;
  GW_RETURN_IF_ERROR(CheckContributor(contribution_.who));
  progress_->set_metrics(std::move(metrics));
  return Finish();
}

void UploadStager::Report(bool whole) {
  if (!overlap_ || (elements_ < overlap_->slice_elements && !is_provisional())) return;
  if (!progress_) SeatEarly(overlap_->began);
  using State = UploadProgress::State;
  if (!contribution_.fault.empty()) {
    progress_->Update({reached_, State::kNotFinite}, contribution_.fault);
  } else {
    progress_->Update({reached_, whole ? State::kWhole : State::kUploading});
  }
}

void UploadStager::SeatEarly(Time began) {
  progress_ = std::make_shared<UploadProgress>(began);
  // The seated contribution shares the buffers that this stager continues to fill.
  seat_({.who = contribution_.who,
         .groups = std::move(contribution_.groups),
         .seniority = contribution_.seniority,
         .schedule = std::move(contribution_.schedule),
         .checksum = contribution_.checksum,
         .sent = contribution_.sent,
         .reservation = std::move(contribution_.reservation),
         .result_layout = contribution_.result_layout,
         .places = contribution_.places,
         .progress = progress_,
         .provisional = contribution_.provisional});
}

std::string UploadStager::FaultIn(size_t tensor, const std::byte* wire, uint64_t elements) {
  const Layout::Entry& entry = (*layout_)[tensor];
  if (entry.spec.is_buffer) return "";
  const double magnitude = PeakMagnitude(entry.format(), wire, elements);
  contribution_.peak = std::max(contribution_.peak, magnitude);
  if (magnitude <= std::numeric_limits<float>::max()) return "";
  if (std::isinf(magnitude)) {
    return absl::StrCat("tensor ", Quoted(entry.spec.name), " holds a NaN or an infinity");
  }
  const std::shared_ptr<const Layout>& result_layout = contribution_.result_layout;
  const DataType held =
      result_layout ? (*result_layout)[contribution_.places[tensor]].spec.dtype : entry.spec.dtype;
  if (SumType(held) != DataType::kFloat32) return "";
  return absl::StrCat("tensor ", Quoted(entry.spec.name), " holds a value beyond float32's range");
}

}  // namespace gradwire::server
