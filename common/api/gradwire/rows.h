// Sparse tensors that are sent as rows, such as the gradient of an embedding. Such a tensor is two
// tensors of a bundle: the indices of its rows, and directly after them the rows.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "gradwire/tensor.h"

namespace gradwire {

// Returns the specs of the indices and of the values, for `count` rows of the tensor `dense`. Row i
// holds the `width` elements that start at element i * `width`.
inline std::array<TensorSpec, 2> RowSpecs(TensorSpec dense, uint64_t count, uint64_t width) {
  TensorSpec indices{"indices/" + dense.name, DataType::kInt64, {count}};
  dense.sparse = {SparseForm::kRows, dense.dtype, std::exchange(dense.shape, {count, width})};
  return {std::move(indices), std::move(dense)};
}

// Returns views of some rows of the tensor `name`, whose first dimension counts its rows. `indices`
// must rise strictly, and `values` has one row for each. Both must outlive the views.
template <std::ranges::contiguous_range Values>
  requires std::ranges::borrowed_range<Values>
std::array<TensorView, 2> RowViews(std::string name, Shape shape, std::span<const int64_t> indices,
                                   Values&& values) {
  uint64_t width = 1;
  for (size_t i = 1; i < shape.size(); ++i) width *= shape[i];
  TensorView rows = View(std::move(name), std::move(shape), std::forward<Values>(values));
  auto [indices_spec, rows_spec] = RowSpecs(std::move(rows.spec), indices.size(), width);
  return {{{std::move(indices_spec), std::as_bytes(indices)}, {std::move(rows_spec), rows.bytes}}};
}

inline bool IsRows(const TensorSpec& spec) {
  return spec.sparse && spec.sparse->form == SparseForm::kRows;
}

}  // namespace gradwire
