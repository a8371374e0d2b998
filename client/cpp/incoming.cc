#include "client/cpp/incoming.h"

#include <algorithm>

#include "client/cpp/outgoing.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "gradwire/error.h"

namespace gradwire::internal {

absl::StatusOr<Targets> Targets::Of(std::span<const MutableTensorView> tensors) {
  Targets targets;
  for (const MutableTensorView& tensor : tensors) {
    GW_RETURN_IF_ERROR(
        AddChecked(tensor.spec, tensor.bytes.size(), Encoding::kNone, targets.layout));
    targets.bytes.push_back(tensor.bytes);
  }
  return targets;
}

absl::Status Incoming::Add(const v1::TensorChunk& chunk) {
  if (!reader_) {
    GW_RETURN_IF_ERROR(wire::AddSpecs(chunk, layout_));
    if (!wire::EndsSpecs(chunk)) return absl::OkStatus();
    if (choose_) {
      GW_ASSIGN_OR_RETURN(chosen_, choose_(layout_));
      targets_ = &chosen_;
    }
    if (pool_) {
      Allocate(*pool_);
    } else {
      GW_RETURN_IF_ERROR(MatchToTargets());
    }
    reader_.emplace(layout_, [this](const Run& run) {
      return DecodeRun(layout_, run, places_[run.tensor].data());
    });
  }
  GW_RETURN_IF_ERROR(reader_->Consume(chunk.data()));
  if (progress_) progress_(received_ += chunk.data().size(), layout_.wire_bytes());
  if (!chunk.last()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(reader_->Finish());
  // Tensors that are tied on the server need not be here.
  for (size_t i = 0; i < layout_.size(); ++i) {
    const std::span<std::byte> owner = places_[layout_[i].owner];
    if (places_[i].data() != owner.data()) std::ranges::copy(owner, places_[i].begin());
  }
  complete_ = true;
  return absl::OkStatus();
}

void Incoming::Allocate(const BufferPool& pool) {
  for (const Layout::Entry& entry : layout_) {
    const Buffer memory =
        entry.is_alias() ? tensors_[entry.owner].owner : pool.Allocate(entry.plain_bytes());
    places_.emplace_back(memory.get(), layout_[entry.owner].plain_bytes());
    tensors_.push_back({entry.spec, places_.back(), memory});
  }
}

absl::Status Incoming::MatchToTargets() {
  const Layout& ours = targets_->layout;
  // For each of our tensors that holds bytes, the server's tensor that fills it.
  std::vector<std::optional<uint32_t>> sources(ours.size());
  for (const Layout::Entry& entry : layout_) {
    const std::string& name = entry.spec.name;
    const std::optional<uint32_t> index = ours.Find(name);
    if (!index) {
      return Error(Reason::kTensorMismatch, "the server's model has ", Quoted(name),
                   " and this one does not", ours.SuggestName(name));
    }
    const Layout::Entry& target = ours[*index];
    if (target.spec.dtype != entry.spec.dtype || target.spec.shape != entry.spec.shape) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name), " is ", FormatType(entry.spec),
                   " on the server and ", FormatType(target.spec), " here");
    }
    const uint32_t source = sources[target.owner].value_or(entry.owner);
    if (source != entry.owner) {
      return Error(Reason::kTensorMismatch, "tensors ", Quoted(name), " and ",
                   Quoted(layout_[source].spec.name), " are tied here but not on the server");
    }
    sources[target.owner] = source;
    places_.push_back(targets_->bytes[target.owner]);
  }
  for (const Layout::Entry& target : ours) {
    if (!fill_all_ || sources[target.owner]) continue;
    return Error(Reason::kTensorMismatch, "this model has ", Quoted(target.spec.name),
                 " and the server's does not", layout_.SuggestName(target.spec.name));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::internal
