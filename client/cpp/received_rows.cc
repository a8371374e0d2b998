#include "client/cpp/received_rows.h"

#include <algorithm>

#include "client/cpp/merge_shards.h"
#include "common/tensor/row_grid.h"
#include "gradwire/rows.h"

namespace gradwire::internal {
namespace {

// Calls `take(index, overlap, bytes)` with each row's bytes that belong to the server's part.
template <typename Take>
void ForEachRow(const ReceivedRows& rows, const Take& take) {
  const RowGrid grid = RowGrid::Of(rows.spec);
  const size_t size = SizeOf(rows.spec.dtype);
  for (size_t row = 0; row < rows.indices.size(); ++row) {
    const RowGrid::Overlap overlap = grid.Clip(rows.indices[row]);
    take(rows.indices[row], overlap,
         std::span(rows.values)
             .subspan((row * grid.width() + overlap.in_row) * size, overlap.count * size));
  }
}

Tensor ZeroTensor(TensorSpec spec, size_t bytes) {
  const auto memory = std::make_shared<std::vector<std::byte>>(bytes);
  return {std::move(spec), *memory, {memory, memory->data()}};
}

}  // namespace

ReceivedRows::ReceivedRows(const TensorSpec& rows)
    : spec(rows),
      indices(rows.shape[0]),
      values(rows.shape[0] * rows.shape[1] * SizeOf(rows.dtype)) {}

absl::Status ReceivedRows::Check() const { return RowGrid::Of(spec).Check(spec.name, indices); }

void ReceivedRows::WriteInto(std::span<std::byte> part) const {
  ForEachRow(*this, [&](int64_t /*index*/, RowGrid::Overlap overlap, auto bytes) {
    std::ranges::copy(bytes, part.subspan(overlap.in_part * SizeOf(spec.dtype)).begin());
  });
}

std::array<Tensor, 2> MergeRows(std::span<const ReceivedRows* const> shards) {
  std::vector<int64_t> all;
  for (const ReceivedRows* rows : shards)
    all.insert(all.end(), rows->indices.begin(), rows->indices.end());
  std::ranges::sort(all);
  all.erase(std::ranges::unique(all).begin(), all.end());
  const TensorSpec whole = WholeSpec(shards[0]->spec);
  const uint64_t width = shards[0]->spec.shape[1];
  const size_t size = SizeOf(whole.dtype);
  const std::array<TensorSpec, 2> specs = RowSpecs(whole, all.size(), width);
  std::array merged = {ZeroTensor(specs[0], all.size() * sizeof(int64_t)),
                       ZeroTensor(specs[1], all.size() * width * size)};
  std::ranges::copy(std::as_bytes(std::span(all)), merged[0].bytes.begin());
  for (const ReceivedRows* rows : shards) {
    ForEachRow(*rows, [&](int64_t index, RowGrid::Overlap overlap, auto bytes) {
      const uint64_t row = std::ranges::lower_bound(all, index) - all.begin();
      std::ranges::copy(bytes,
                        merged[1].bytes.subspan((row * width + overlap.in_row) * size).begin());
    });
  }
  return merged;
}

}  // namespace gradwire::internal
