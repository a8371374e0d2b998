// Relates the rows of a sparse tensor to the elements that a server holds of it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "common/tensor/layout.h"

namespace gradwire {

// The rows of one width that reach into a tensor, or into a shard's part of it. A part need not
// start or end where a row does.
class RowGrid {
 public:
  // The elements that a row and the part have in common.
  struct Overlap {
    uint64_t in_row = 0;
    uint64_t in_part = 0;
    uint64_t count = 0;
  };

  RowGrid(uint64_t first_element, uint64_t elements, uint64_t width)
      : first_(first_element), stop_(first_element + elements), width_(width) {}
  RowGrid(const Layout::Entry& dense, uint64_t width)
      : RowGrid(dense.spec.part ? dense.spec.part->first_element : 0, dense.elements, width) {}
  // `rows` must be the valid spec of a sparse tensor's rows.
  static RowGrid Of(const TensorSpec& rows);

  uint64_t width() const { return width_; }
  uint64_t first_row() const { return first_ / width_; }
  uint64_t stop_row() const { return first_ == stop_ ? first_row() : (stop_ - 1) / width_ + 1; }

  // `row` must be in [first_row(), stop_row()).
  Overlap Clip(uint64_t row) const {
    const uint64_t first = std::max(row * width_, first_);
    return {first - row * width_, first - first_, std::min((row + 1) * width_, stop_) - first};
  }

  // Fails unless the indices of tensor `name` rise strictly, and name rows of this grid.
  absl::Status Check(std::string_view name, std::span<const int64_t> indices) const;

 private:
  uint64_t first_;
  uint64_t stop_;
  uint64_t width_;
};

}  // namespace gradwire
