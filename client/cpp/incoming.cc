#include "client/cpp/incoming.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/topk.h"
#include "common/tensor/delta_specs.h"
#include "common/tensor/topk_specs.h"
#include "common/wire/chunks.h"
#include "gradwire/error.h"
#include "gradwire/rows.h"

namespace gradwire::internal {
namespace {

absl::Status OnlySomeShardsHave(std::string_view name, std::string_view what) {
  return Error(Reason::kShardsDiffer, "only some shards have ", Quoted(name), " in ", what,
               ", for example because the only worker that sent it disconnected during its "
               "upload: try again");
}

}  // namespace

absl::Status Incoming::Add(const v1::TensorChunk& chunk) {
  if (!reader_) {
    GW_RETURN_IF_ERROR(wire::AddSpecs(chunk, layout_));
    if (!wire::EndsSpecs(chunk)) return absl::OkStatus();
    GW_RETURN_IF_ERROR(Place());
    if (finds_checksums_) checksums_.emplace(layout_);
    reader_.emplace(layout_, [this](const Run& run) {
      std::span<std::byte> place = places_[run.tensor];
      if (layout_.HoldsIndices(run.tensor)) {
        place =
            std::as_writable_bytes(std::span(rows_.at(layout_[run.tensor + 1].spec.name).indices));
      } else if (IsRows(layout_[run.tensor].spec)) {
        place = rows_.at(layout_[run.tensor].spec.name).values;
      } else if (const auto packed = packed_.find(run.tensor); packed != packed_.end()) {
        place = packed->second;
      }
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
  GW_RETURN_IF_ERROR(ExpandPacked());
  GW_RETURN_IF_ERROR(FillAliasesAndRows());
  complete_ = true;
  return absl::OkStatus();
}

absl::Status Incoming::ExpandPacked() {
  for (const auto& [index, bytes] : packed_) {
    const TensorSpec& spec = layout_[index].spec;
    const DataType dtype = DenseSpec(spec).dtype;
    const std::span<std::byte> place = places_[index];
    if (place.empty()) continue;
    if (IsTopK(spec)) {
      const absl::Status status = ExpandTopK(dtype, DenseElements(spec), bytes, place.data());
      if (!status.ok()) return BadTopK(spec, status);
      continue;
    }
    const absl::StatusOr<UnpackedDelta> delta = UnpackedDelta::Of(dtype, place.size(), bytes);
    if (!delta.ok()) return BadDelta(spec, delta.status());
    if (delta->Apply(place.data(), 0, delta->blocks()) == delta->checksum()) continue;
    delta->Revert(place.data());
    missed_delta_ = true;
  }
  return absl::OkStatus();
}

absl::Status Incoming::FillAliasesAndRows() {
  for (const auto& [name, rows] : rows_) GW_RETURN_IF_ERROR(rows.Check());
  for (size_t i = 0; i < layout_.size(); ++i) {
    const uint32_t owner = layout_[i].owner;
    if (IsRows(layout_[i].spec)) {
      if (writes_rows_) rows_.at(layout_[owner].spec.name).WriteInto(places_[i]);
    } else if (places_[i].data() != places_[owner].data()) {
      // Tensors that are tied on the server may have separate memory here.
      std::ranges::copy(places_[owner], places_[i].begin());
    }
  }
  return absl::OkStatus();
}

std::optional<uint64_t> Incoming::checksum(std::string_view name) const {
  const std::optional<uint32_t> index = layout_.Find(name);
  if (!index || !checksums_ || !complete_ || layout_[*index].is_sparse()) return std::nullopt;
  return checksums_->sum(*index);
}

bool Incoming::IsPlaced(size_t index) const {
  return !layout_.HoldsIndices(index) && (writes_rows_ || !IsRows(layout_[index].spec));
}

absl::Status Incoming::Place() {
  for (size_t i = 0; i < layout_.size(); ++i) {
    if (layout_.HoldsIndices(i)) rows_.emplace(layout_[i + 1].spec.name, layout_[i + 1].spec);
    const Layout::Entry& entry = layout_[i];
    if (expands_packed_ && entry.is_sparse() && !IsRows(entry.spec) && !entry.is_alias())
      packed_[i].resize(entry.plain_bytes());
  }
  const bool is_whole = &whole() == &layout_;
  for (size_t i = 0; !is_whole && i < layout_.size(); ++i) {
    if (IsPlaced(i)) GW_RETURN_IF_ERROR(whole_.Add(WholeSpec(layout_[i].spec)));
  }
  GW_ASSIGN_OR_RETURN(places_, destination_.Place(whole(), version_));
  if (is_whole) return absl::OkStatus();
  const Destination::Places wholes = std::exchange(places_, Destination::Places(layout_.size()));
  for (size_t i = 0, next = 0; i < layout_.size(); ++i) {
    if (!IsPlaced(i)) continue;
    const TensorSpec& spec = layout_[i].spec;
    const std::span<std::byte> memory = wholes[next++];
    const size_t size = SizeOf(spec.sparse ? spec.sparse->dtype : spec.dtype);
    if (spec.part) {
      const uint64_t elements = spec.sparse ? spec.sparse->shape[0] : layout_[i].elements;
      places_[i] = memory.subspan(spec.part->first_element * size, elements * size);
    } else if (shard_.index == 0) {
      places_[i] = memory;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Tensor>> MergeRows(std::span<const Incoming* const> shards) {
  std::map<std::string_view, std::vector<const ReceivedRows*>> by_name;
  for (const Incoming* shard : shards) {
    for (const auto& [name, rows] : shard->rows()) by_name[name].push_back(&rows);
  }
  std::vector<Tensor> tensors;
  for (const auto& [name, parts] : by_name) {
    const auto has_other_rows = [&first = parts[0]->spec](const ReceivedRows* part) {
      return part->spec.shape[1] != first.shape[1] || part->spec.dtype != first.dtype;
    };
    if (parts.size() < shards.size() || std::ranges::any_of(parts, has_other_rows))
      return OnlySomeShardsHave(name, "their results");
    std::ranges::move(MergeRows(parts), std::back_inserter(tensors));
  }
  return tensors;
}

absl::Status CheckSameTensors(const Incoming& a, const Incoming& b, std::string_view what) {
  if (&a == &b) return absl::OkStatus();
  for (const auto& [ours, theirs] :
       {std::pair(&a.whole(), &b.whole()), std::pair(&b.whole(), &a.whole())}) {
    for (const Layout::Entry& entry : *ours) {
      const std::optional<uint32_t> found = theirs->Find(entry.spec.name);
      if (found && (*theirs)[*found].spec == entry.spec) continue;
      return OnlySomeShardsHave(entry.spec.name, what);
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire::internal
