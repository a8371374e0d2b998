#include "server/reduce/upload/topk_rows.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/topk.h"
#include "common/tensor/topk_specs.h"
#include "gradwire/error.h"
#include "gradwire/rows.h"

namespace gradwire::server {
namespace {

bool HasTopK(const Layout& layout) {
  return layout.has_sparse() &&
         std::ranges::any_of(layout, [](const Layout::Entry& entry) { return IsTopK(entry.spec); });
}

// Appends the indices and the rows of the top-k tensor `index` to `layout` and `tensors`.
absl::Status UnpackTensor(Contribution& contribution, size_t index, Layout& layout,
                          std::vector<Buffer>& tensors) {
  const Layout::Entry& entry = (*contribution.sent.layout)[index];
  const TensorSpec dense = DenseSpec(entry.spec);
  TopKReader reader(dense.dtype, DenseElements(dense),
                    {contribution.sent.tensors[index].get(), entry.plain_bytes()});
  if (reader.entries() > MostEntries(entry.spec)) {
    return BadTopK(dense, absl::InvalidArgumentError(absl::StrCat(
                              "has more than ", kMostEntriesPerBlock, " entries for each block")));
  }
  for (TensorSpec& spec : RowSpecs(dense, reader.entries(), 1)) {
    GW_RETURN_IF_ERROR(layout.Add(std::move(spec)));
    tensors.push_back(contribution.reservation.Allocate(layout[layout.size() - 1].plain_bytes()));
  }
  auto* next_index = reinterpret_cast<uint64_t*>(tensors[tensors.size() - 2].get());
  std::byte* next_value = tensors.back().get();
  const uint64_t first = dense.part ? dense.part->first_element : 0;
  const absl::Status status =
      reader.Read([&](std::span<const uint64_t> indices, const std::byte* values) {
        for (const uint64_t each : indices) *next_index++ = first + each;
        next_value = std::copy_n(values, indices.size() * SizeOf(dense.dtype), next_value);
      });
  if (!status.ok()) return BadTopK(dense, status);
  contribution.peak = std::max(contribution.peak, reader.peak());
  if (std::isinf(reader.peak()) && contribution.fault.empty())
    contribution.fault = absl::StrCat("tensor ", Quoted(dense.name), " holds a NaN or an infinity");
  return absl::OkStatus();
}

}  // namespace

uint64_t MostEntries(const TensorSpec& spec) {
  const uint64_t elements = DenseElements(spec);
  return std::min(elements, kMostEntriesPerBlock * BlocksOf(elements));
}

uint64_t BytesToUnpack(const Layout& sent) {
  if (!HasTopK(sent)) return 0;
  uint64_t bytes = sent.footprint();
  for (const Layout::Entry& entry : sent) {
    if (IsTopK(entry.spec))
      bytes += MostEntries(entry.spec) * (sizeof(int64_t) + SizeOf(DenseSpec(entry.spec).dtype));
  }
  return bytes;
}

absl::Status UnpackTopK(Contribution& contribution) {
  const Layout& sent = *contribution.sent.layout;
  if (!contribution.counts() || !HasTopK(sent)) return absl::OkStatus();
  const auto layout = std::make_shared<Layout>();
  std::vector<Buffer> tensors;
  std::vector<uint32_t> places;
  for (size_t i = 0; i < sent.size(); ++i) {
    const bool is_topk = IsTopK(sent[i].spec);
    if (is_topk) {
      GW_RETURN_IF_ERROR(UnpackTensor(contribution, i, *layout, tensors));
      contribution.unpacked.push_back(layout->size() - 1);
    } else {
      GW_RETURN_IF_ERROR(layout->Add(sent[i].spec, sent[i].encoding));
      tensors.push_back(contribution.sent.tensors[i]);
    }
    if (contribution.places.empty()) continue;
    if (is_topk) places.push_back(Contribution::kNowhere);
    places.push_back(contribution.places[i]);
  }
  contribution.sent = {layout, std::move(tensors)};
  contribution.places = std::move(places);
  return absl::OkStatus();
}

}  // namespace gradwire::server
