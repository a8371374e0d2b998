#include "server/reduce/upload/contribution.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/row_grid.h"
#include "gradwire/error.h"
#include "server/reduce/aggregator.h"
#include "server/reduce/upload/topk_rows.h"

namespace gradwire::server {
namespace {

// Any count of examples or tokens is below this limit, and the total weight of a full round still
// fits in a float32.
constexpr double kMaxWeight = 1e30;

absl::Status CheckFits(const TensorSpec& sent, const TensorSpec& held) {
  const bool types_agree = sent.dtype == held.dtype || (IsFloat(sent.dtype) && IsFloat(held.dtype));
  if (sent.shape != held.shape || sent.part != held.part || !types_agree) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " was sent as ",
                 FormatType(sent), " but the model's is ", FormatType(held),
                 ": send it with the model's type and shape, or push the new model first");
  }
  if (sent.is_buffer != held.is_buffer) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name),
                 held.is_buffer ? " is a buffer in the model: send its value with is_buffer set"
                                : " is not a buffer in the model: send its gradient without "
                                  "is_buffer, or push the model again with it marked as one");
  }
  if (!held.is_buffer && !IsFloatOrComplex(held.dtype)) {
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " is ", NameOf(held.dtype),
                 " and cannot have a gradient: leave it out, or push it as a buffer");
  }
  return absl::OkStatus();
}

absl::Status CheckWriteFits(const TensorSpec& sent, const TensorSpec& held) {
  if (sent.dtype == held.dtype && sent.shape == held.shape && sent.part == held.part &&
      sent.is_buffer && sent.alias_of.empty()) {
    return absl::OkStatus();
  }
  return Error(Reason::kTensorMismatch, "tensor ", Quoted(sent.name), " was sent as ",
               FormatType(sent), ": send it as ", FormatType(held),
               ", with its own bytes and with is_buffer set");
}

}  // namespace

bool IsWrite(const TensorSpec& sent, const Layout& model) {
  return sent.name.starts_with(kValuePrefix) && !model.Find(sent.name);
}

absl::Status CheckContributor(const Contributor& contributor) {
  GW_RETURN_IF_ERROR(CheckName("worker", contributor.worker));
  if (std::isnan(contributor.weight) || contributor.weight < 0 || contributor.weight > kMaxWeight) {
    return Error(Reason::kInvalidRequest, "the contribution's weight is ", contributor.weight,
                 ": it must be from 0 to ", kMaxWeight);
  }
  if (contributor.metrics.size() > kMaxMetrics) {
    return Error(Reason::kLimitExceeded, "the contribution has ", contributor.metrics.size(),
                 " metrics: send at most ", kMaxMetrics);
  }
  for (const auto& [name, value] : contributor.metrics) {
    GW_RETURN_IF_ERROR(CheckLabel("the metric name", name));
  }
  return absl::OkStatus();
}

absl::Status CheckReducible(const TensorSpec& spec) {
  if (spec.sparse && (!IsFloatOrComplex(spec.sparse->dtype) || !spec.alias_of.empty())) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name),
                 " is sparse, and only floating-point rows with bytes of their own can be reduced: "
                 "send it dense");
  }
  if (IsReducible(spec.dtype)) return absl::OkStatus();
  return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), " is ", NameOf(spec.dtype),
               ", which is stored but never reduced: leave it out, or convert it to float32");
}

absl::StatusOr<std::vector<uint32_t>> MatchToModel(const Layout& sent, const Layout& model) {
  std::vector<uint32_t> places;
  places.reserve(sent.size());
  std::vector<bool> taken(model.size());
  for (const Layout::Entry& entry : sent) {
    if (sent.HoldsIndices(places.size())) {
      places.push_back(Contribution::kNowhere);
      continue;
    }
    const std::string& name = entry.spec.name;
    const bool is_write = IsWrite(entry.spec, model);
    const std::optional<uint32_t> index =
        model.Find(std::string_view(name).substr(is_write ? kValuePrefix.size() : 0));
    if (!index) {
      return Error(Reason::kTensorMismatch, "the model has no tensor ", Quoted(name), ", sent as ",
                   FormatType(entry.spec), model.SuggestName(name),
                   ". Leave it out, or push a model that has it");
    }
    const uint32_t owner = model[*index].owner;
    if (is_write) {
      GW_RETURN_IF_ERROR(CheckWriteFits(entry.spec, model[*index].spec));
      places.push_back(owner);
      continue;
    }
    GW_RETURN_IF_ERROR(CheckReducible(entry.spec));
    GW_RETURN_IF_ERROR(CheckFits(DenseSpec(entry.spec), model[*index].spec));
    if (entry.is_alias() && places[entry.owner] != owner) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name), " was sent as an alias of ",
                   Quoted(entry.spec.alias_of),
                   " but is not tied to it in the model: send it with its own bytes");
    }
    if (!entry.is_alias() && taken[owner]) {
      return Error(Reason::kTensorMismatch, "tensor ", Quoted(name),
                   " is tied to another that was sent too: send one gradient for the two");
    }
    taken[owner] = true;
    places.push_back(owner);
  }
  return places;
}

uint64_t Contribution::BytesToStage(const Layout& sent) {
  return sent.wire_bytes() + sent.footprint() + BytesToUnpack(sent);
}

bool Contribution::HasWrites() const {
  return std::ranges::any_of(*sent.layout, [&](const Layout::Entry& entry) {
    return IsWrite(entry.spec, *result_layout);
  });
}

absl::Status Contribution::CheckIndices() const {
  const Layout& layout = *sent.layout;
  if (!layout.has_sparse() || !counts()) return absl::OkStatus();
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!layout.HoldsIndices(i)) continue;
    const TensorSpec& spec = layout[i + 1].spec;
    GW_RETURN_IF_ERROR(RowGrid::Of(spec).Check(
        spec.name, {reinterpret_cast<const int64_t*>(sent.tensors[i].get()), layout[i].elements}));
  }
  return absl::OkStatus();
}

void Contribution::SeparateRows() {
  if (!sent.layout || !sent.layout->has_sparse()) return;
  for (size_t i = 0; i < places.size(); ++i) {
    const Layout::Entry& entry = (*sent.layout)[i];
    if (!entry.is_sparse() || places[i] == kNowhere) continue;
    rows.push_back({std::exchange(places[i], kNowhere), entry.format(), entry.spec.shape[0],
                    entry.spec.shape[1], std::move(sent.tensors[i - 1]), std::move(sent.tensors[i]),
                    std::ranges::binary_search(unpacked, i)});
  }
}

void Contribution::DropTensors() {
  rows = {};
  DropAllButRows();
}

void Contribution::DropAllButRows() {
  writes = {};
  sent = {};
  places = {};
  reservation = {};
}

}  // namespace gradwire::server
