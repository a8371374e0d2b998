#include "client/cpp/incoming.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "gradwire/error.h"

namespace gradwire::internal {

absl::Status Incoming::Add(const v1::TensorChunk& chunk) {
  if (!reader_) {
    GW_RETURN_IF_ERROR(wire::AddSpecs(chunk, layout_));
    if (!wire::EndsSpecs(chunk)) return absl::OkStatus();
    GW_RETURN_IF_ERROR(Place());
    if (finds_checksums_) checksums_.emplace(layout_);
    reader_.emplace(layout_, [this](const Run& run) {
      const std::span<std::byte> place = places_[run.tensor];
      if (place.empty()) return absl::OkStatus();
      return checksums_ ? checksums_->Decode(run, place.data())
                        : DecodeRun(layout_, run, place.data());
    });
  }
  GW_RETURN_IF_ERROR(reader_->Consume(chunk.data()));
  if (progress_ != nullptr)
    progress_->Report(shard_.index, received_ += chunk.data().size(), layout_.wire_bytes());
  if (!chunk.last()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(reader_->Finish());
  // Tensors that are tied on the server may have separate memory here, so copy the values to each.
  for (size_t i = 0; i < layout_.size(); ++i) {
    const std::span<std::byte> owner = places_[layout_[i].owner];
    if (places_[i].data() != owner.data()) std::ranges::copy(owner, places_[i].begin());
  }
  complete_ = true;
  return absl::OkStatus();
}

std::optional<uint64_t> Incoming::checksum(std::string_view name) const {
  const std::optional<uint32_t> index = layout_.Find(name);
  if (!index || !checksums_ || !complete_) return std::nullopt;
  return checksums_->sum(*index);
}

absl::Status Incoming::Place() {
  for (size_t i = 0; shard_.count > 1 && i < layout_.size(); ++i) {
    TensorSpec spec = layout_[i].spec;
    if (const std::optional<TensorPart> part = std::exchange(spec.part, std::nullopt))
      spec.shape = part->shape;
    GW_RETURN_IF_ERROR(whole_.Add(std::move(spec)));
  }
  GW_ASSIGN_OR_RETURN(places_, destination_.Place(whole(), version_));
  for (size_t i = 0; shard_.count > 1 && i < layout_.size(); ++i) {
    const TensorSpec& spec = layout_[i].spec;
    const size_t size = SizeOf(spec.dtype);
    if (spec.part) {
      places_[i] = places_[i].subspan(spec.part->first_element * size, layout_[i].elements * size);
    } else if (shard_.index > 0) {
      places_[i] = {};
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameTensors(const Incoming& a, const Incoming& b, std::string_view what) {
  if (&a == &b) return absl::OkStatus();
  for (const auto& [ours, theirs] :
       {std::pair(&a.whole(), &b.whole()), std::pair(&b.whole(), &a.whole())}) {
    for (const Layout::Entry& entry : *ours) {
      const std::optional<uint32_t> found = theirs->Find(entry.spec.name);
      if (found && (*theirs)[*found].spec == entry.spec) continue;
      return Error(Reason::kShardsDiffer, "only some shards have ", Quoted(entry.spec.name), " in ",
                   what,
                   ", for example because the only worker that sent it disconnected during its "
                   "upload: try again");
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire::internal
