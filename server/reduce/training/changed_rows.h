// Remembers when each row of a tensor last changed, so that a reply can hold only the rows that a
// worker lacks.
#pragma once

#include <optional>
#include <span>

#include "common/tensor/row_grid.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

class ChangedRows {
 public:
  // Some rows of the tensor, as a bundle holds them.
  struct Rows {
    uint64_t count = 0;
    Buffer indices;
    Buffer values;
  };

  // Starts to follow a tensor from version `number` on. Returns nullopt if memory is short.
  static std::optional<ChangedRows> Follow(const Layout::Entry& dense, uint64_t width,
                                           uint64_t number, Account& account);

  uint64_t width() const { return grid_.width(); }
  // Compare works on this many slices, which may run concurrently.
  size_t slice_count() const { return (changed_in_.size() + slice_rows_ - 1) / slice_rows_; }
  // Marks the slice's rows that differ between `before` and `after`, which is version `number`.
  void Compare(size_t slice, const std::byte* before, const std::byte* after, uint64_t number);

  // Returns the rows of `tensor` that have changed since version `base`. Returns nullopt if they
  // are unknown, if the whole tensor is no larger, or if memory is short.
  std::optional<Rows> Since(uint64_t base, const std::byte* tensor, Account& account) const;

 private:
  ChangedRows(RowGrid grid, size_t element_bytes, uint64_t since, Buffer memory);

  RowGrid grid_;
  size_t element_bytes_;
  uint64_t slice_rows_;
  uint64_t since_;
  Buffer memory_;
  // For each row, the number of the version that last changed it, or 0.
  std::span<uint64_t> changed_in_;
};

}  // namespace gradwire::server
