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

uint64_t Contribution::BytesToStage(const Layout& sent) {
  return sent.wire_bytes() + sent.footprint() + BytesToUnpack(sent);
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
