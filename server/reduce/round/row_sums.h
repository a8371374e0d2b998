// Adds up the rows of sparse tensors. A round does that on the host, in time that grows with the
// rows, and hands the aggregator the sum as one term.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/reduce/upload/contribution.h"

namespace gradwire::server {

// One worker's rows of a tensor, with that worker's weight.
struct RowTerm {
  const SentRows* rows = nullptr;
  double weight = 1;
};

// Returns the indices that any of the terms has, in ascending order.
std::vector<int64_t> UnionOfIndices(std::span<const RowTerm> terms);

// Returns the sum of the squares of those of the rows' values that lie in the tensor `dense`.
double SquaresOf(const Layout::Entry& dense, const SentRows& rows);

// A running result in the SumType of a tensor. `values` times `weight` is the weighted sum so far.
struct RowSum {
  std::byte* values = nullptr;
  // 0 if `values` is uninitialized.
  double weight = 0;
  // If set, `values` holds only these rows, which must include those of every term.
  std::optional<std::span<const int64_t>> indices;
};

// Adds the terms, in order, to `sum` for the tensor `dense`, and returns the sum's new weight. With
// `as_mean` that is the total weight, and otherwise 1.
double AddRows(const Layout::Entry& dense, std::span<const RowTerm> terms, bool as_mean,
               const RowSum& sum);

}  // namespace gradwire::server
