#include "server/reduce/training/changed_rows.h"

#include <algorithm>
#include <cstring>

#include "common/base/limits.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {
namespace {

// Returns null if there is no room.
Buffer AllocateIfRoom(Account& account, uint64_t bytes) {
  Buffer memory;
  if (std::optional<Reservation> room = account.TryReserve(bytes))
    CatchAsStatus([&] { memory = room->Allocate(bytes); }).IgnoreError();
  return memory;
}

}  // namespace

std::optional<ChangedRows> ChangedRows::Follow(const Layout::Entry& dense, uint64_t width,
                                               uint64_t number, Account& account) {
  const RowGrid grid(dense, width);
  Buffer memory = AllocateIfRoom(account, (grid.stop_row() - grid.first_row()) * sizeof(uint64_t));
  if (!memory) return std::nullopt;
  return ChangedRows(grid, SizeOf(dense.spec.dtype), number, std::move(memory));
}

ChangedRows::ChangedRows(RowGrid grid, size_t element_bytes, uint64_t since, Buffer memory)
    : grid_(grid),
      element_bytes_(element_bytes),
      slice_rows_(std::max<uint64_t>(1, 256 * kKiB / (grid.width() * element_bytes))),
      since_(since),
      memory_(std::move(memory)),
      changed_in_(reinterpret_cast<uint64_t*>(memory_.get()), grid.stop_row() - grid.first_row()) {
  std::ranges::fill(changed_in_, 0);
}

void ChangedRows::Compare(size_t slice, const std::byte* before, const std::byte* after,
                          uint64_t number) {
  const uint64_t stop = std::min<uint64_t>((slice + 1) * slice_rows_, changed_in_.size());
  for (uint64_t row = slice * slice_rows_; row < stop; ++row) {
    const RowGrid::Overlap overlap = grid_.Clip(grid_.first_row() + row);
    const uint64_t at = overlap.in_part * element_bytes_;
    if (std::memcmp(before + at, after + at, overlap.count * element_bytes_) != 0)
      changed_in_[row] = number;
  }
}

std::optional<ChangedRows::Rows> ChangedRows::Since(uint64_t base, const std::byte* tensor,
                                                    Account& account) const {
  if (base < since_) return std::nullopt;
  const uint64_t count = std::ranges::count_if(changed_in_, [&](uint64_t at) { return at > base; });
  const uint64_t row_bytes = width() * element_bytes_;
  if (count * (row_bytes + sizeof(int64_t)) >= changed_in_.size() * row_bytes) return std::nullopt;
  Rows rows{count, AllocateIfRoom(account, count * sizeof(int64_t)),
            AllocateIfRoom(account, count * row_bytes)};
  if (!rows.indices || !rows.values) return std::nullopt;
  auto* index = reinterpret_cast<int64_t*>(rows.indices.get());
  std::byte* values = rows.values.get();
  for (uint64_t row = 0; row < changed_in_.size(); ++row) {
    if (changed_in_[row] <= base) continue;
    *index++ = static_cast<int64_t>(grid_.first_row() + row);
    const RowGrid::Overlap overlap = grid_.Clip(grid_.first_row() + row);
    if (overlap.count < width()) std::memset(values, 0, row_bytes);
    std::memcpy(values + overlap.in_row * element_bytes_, tensor + overlap.in_part * element_bytes_,
                overlap.count * element_bytes_);
    values += row_bytes;
  }
  return rows;
}

}  // namespace gradwire::server
