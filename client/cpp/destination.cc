#include "client/cpp/destination.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "client/cpp/errors.h"
#include "client/cpp/outgoing.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::internal {
namespace {

constexpr const char* kMatchIt =
    ". Build the model that was pushed, use another name, or remove the server's with `gradwire "
    "delete`";

// Returns the memory in `targets` of each tensor in `layout`.
absl::StatusOr<Destination::Places> MatchToTargets(const Layout& layout, const Targets& targets,
                                                   bool fill_all) {
  Destination::Places places;
  const Layout& ours = targets.layout;
  // For each target that is not an alias, the index of the server's tensor that fills it.
  std::vector<std::optional<uint32_t>> sources(ours.size());
  for (const Layout::Entry& entry : layout) {
    const std::string& name = entry.spec.name;
    const std::optional<uint32_t> index = ours.Find(name);
    if (!index) {
      return Error(Reason::kTensorMismatch, "the server's model has ", Quoted(name),
                   " and this one does not", ours.SuggestName(name), kMatchIt);
    }
    const Layout::Entry& target = ours[*index];
    if (target.spec.dtype != entry.spec.dtype || target.spec.shape != entry.spec.shape) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name), " is ", FormatType(entry.spec),
                   " on the server and ", FormatType(target.spec), " here", kMatchIt);
    }
    const uint32_t source = sources[target.owner].value_or(entry.owner);
    if (source != entry.owner) {
      return Error(
          Reason::kTensorMismatch, "tensors ", Quoted(name), " and ",
          Quoted(layout[source].spec.name),
          " are tied here but not on the server: untie them, or push the model with them tied");
    }
    sources[target.owner] = source;
    places.push_back(targets.bytes[target.owner]);
  }
  for (const Layout::Entry& target : ours) {
    if (!fill_all || sources[target.owner]) continue;
    return Error(Reason::kTensorMismatch, "this model has ", Quoted(target.spec.name),
                 " and the server's does not", layout.SuggestName(target.spec.name), kMatchIt);
  }
  return places;
}

}  // namespace

absl::StatusOr<Targets> Targets::Of(std::span<const MutableTensorView> tensors) {
  Targets targets;
  for (const MutableTensorView& tensor : tensors) {
    GW_RETURN_IF_ERROR(
        AddChecked(tensor.spec, tensor.bytes.size(), Encoding::kNone, targets.layout));
    targets.bytes.push_back(tensor.bytes);
  }
  return targets;
}

void Overwrite::Begin(uint64_t version) {
  absl::MutexLock lock(mutex_);
  versions_.insert(version);
}

bool Overwrite::begun() const {
  absl::MutexLock lock(mutex_);
  return !versions_.empty();
}

absl::Status Overwrite::Explain(const absl::Status& failure) const {
  absl::MutexLock lock(mutex_);
  if (versions_.empty()) return failure;
  const std::string message =
      absl::StrCat(failure.message(), ". Now this worker's weights are a mix of ",
                   held_ ? absl::StrCat("version ", *held_) : "what they held before",
                   " and version ", absl::StrJoin(versions_, " and version "),
                   ": pull them again, or load your own checkpoint, before you use or save them");
  return Reworded(failure, message);
}

absl::StatusOr<Destination::Places> Destination::Place(const Layout& layout, uint64_t version) {
  absl::MutexLock lock(mutex_);
  if (pool_) return Allocate(*pool_, layout);
  if (targets_ == nullptr) {
    GW_ASSIGN_OR_RETURN(chosen_, choose_(layout));
    targets_ = &chosen_;
  }
  GW_ASSIGN_OR_RETURN(Places places, MatchToTargets(layout, *targets_, fill_all_));
  overwrite_->Begin(version);
  return places;
}

std::vector<Tensor> Destination::TensorsOf(const Layout& layout) {
  absl::MutexLock lock(mutex_);
  std::vector<Tensor> tensors;
  if (!pool_) return tensors;
  for (const Layout::Entry& entry : layout) {
    const Layout::Entry& owner = layout[entry.owner];
    const Buffer& memory = allocated_.at({owner.spec.name, owner.plain_bytes()});
    tensors.push_back({entry.spec, {memory.get(), owner.plain_bytes()}, memory});
  }
  return tensors;
}

Destination::Places Destination::Allocate(const BufferPool& pool, const Layout& layout) {
  Places places;
  for (const Layout::Entry& entry : layout) {
    const Layout::Entry& owner = layout[entry.owner];
    Buffer& memory = allocated_[{owner.spec.name, owner.plain_bytes()}];
    if (!memory) memory = pool.Allocate(owner.plain_bytes());
    places.emplace_back(memory.get(), owner.plain_bytes());
  }
  return places;
}

absl::Status CopyInto(const Targets& targets, bool fill_all, std::span<const Tensor> tensors) {
  Layout layout;
  for (const Tensor& tensor : tensors) GW_RETURN_IF_ERROR(layout.Add(tensor.spec));
  GW_ASSIGN_OR_RETURN(const Destination::Places places, MatchToTargets(layout, targets, fill_all));
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (layout[i].is_alias() && places[i].data() == places[layout[i].owner].data()) continue;
    std::ranges::copy(tensors[i].bytes, places[i].begin());
  }
  return absl::OkStatus();
}

}  // namespace gradwire::internal
