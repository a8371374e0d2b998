#include "common/tensor/row_grid.h"

#include <functional>
#include <utility>

#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire {

RowGrid RowGrid::Of(const TensorSpec& rows) {
  return {rows.part ? rows.part->first_element : 0, DenseElements(rows), rows.shape[1]};
}

absl::Status RowGrid::Check(std::string_view name, std::span<const int64_t> indices) const {
  if (const auto pair = std::ranges::adjacent_find(indices, std::greater_equal());
      pair != indices.end()) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(name), " has row ", pair[1],
                 " after row ", pair[0], ": sort the rows, and add up those with the same index");
  }
  if (indices.empty()) return absl::OkStatus();
  for (const int64_t index : {indices.front(), indices.back()}) {
    if (std::cmp_greater_equal(index, first_row()) && std::cmp_less(index, stop_row())) continue;
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(name), " has no row ", index,
                 " here: send indices of at least ", first_row(), " and below ", stop_row());
  }
  return absl::OkStatus();
}

}  // namespace gradwire
