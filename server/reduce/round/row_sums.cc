#include "server/reduce/round/row_sums.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "common/codec/sum.h"
#include "common/tensor/row_grid.h"
#include "server/reduce/aggregator.h"

namespace gradwire::server {
namespace {

// Reads real numbers from a tensor's wire bytes, and decodes them a block at a time.
class ValueReader {
 public:
  ValueReader(const std::byte* wire, Format format, uint64_t count)
      : wire_(wire), format_(format), count_(count) {}

  // Returns the values from number `at` to the end of its block.
  std::span<const double> From(uint64_t at) {
    const uint64_t first = at / kBlockElements * kBlockElements;
    const uint64_t count = std::min(kBlockElements, count_ - first);
    if (first_ != first) Load(wire_ + format_.Bytes(first), count);
    first_ = first;
    return std::span(block_).first(count).subspan(at - first);
  }

 private:
  void Load(const std::byte* wire, uint64_t count) {
    if (format_ == Format{DataType::kFloat64}) {
      std::memcpy(block_.data(), wire, count * sizeof(double));
      return;
    }
    std::array<float, kBlockElements> floats;
    const Addend addend{wire, format_};
    WeightedSum({&addend, 1}, 1, count, floats.data());
    std::copy_n(floats.begin(), count, block_.begin());
  }

  const std::byte* wire_;
  Format format_;
  uint64_t count_;
  std::optional<uint64_t> first_;
  std::array<double, kBlockElements> block_{};
};

// `reals` is the number of real numbers in an element.
template <typename Real>
void AddTerm(const RowGrid& grid, uint64_t reals, const SentRows& rows, double factor,
             const RowSum& sum) {
  ValueReader reader(rows.values.get(), {RealType(rows.format.dtype), rows.format.encoding},
                     rows.count * rows.width * reals);
  uint64_t row_start = 0;
  uint64_t position = 0;
  for (const int64_t index : rows.indices()) {
    const RowGrid::Overlap overlap = grid.Clip(index);
    uint64_t target = overlap.in_part;
    if (sum.indices) {
      while ((*sum.indices)[position] < index) ++position;
      target = position * rows.width + overlap.in_row;
    }
    Real* to = reinterpret_cast<Real*>(sum.values) + target * reals;
    uint64_t at = (row_start + overlap.in_row) * reals;
    for (const uint64_t stop = at + overlap.count * reals; at < stop;) {
      const std::span<const double> values = reader.From(at);
      const uint64_t count = std::min<uint64_t>(values.size(), stop - at);
      for (const double value : values.first(count)) *to++ += static_cast<Real>(factor * value);
      at += count;
    }
    row_start += rows.width;
  }
}

template <typename Real>
double AddTerms(const Layout::Entry& dense, std::span<const RowTerm> terms, bool as_mean,
                const RowSum& sum) {
  const uint64_t reals = IsComplex(dense.spec.dtype) ? 2 : 1;
  const uint64_t elements =
      sum.indices ? sum.indices->size() * terms.front().rows->width : dense.elements;
  const std::span values(reinterpret_cast<Real*>(sum.values), elements * reals);
  double weight = as_mean ? sum.weight : 1;
  for (const RowTerm& term : terms) weight += as_mean ? term.weight : 0;
  if (sum.weight == 0) {
    std::ranges::fill(values, Real{0});
  } else if (sum.weight != weight) {
    for (Real& value : values) value = static_cast<Real>(value * (sum.weight / weight));
  }
  for (const RowTerm& term : terms)
    AddTerm<Real>({dense, term.rows->width}, reals, *term.rows, term.weight / weight, sum);
  return weight;
}

}  // namespace

std::vector<int64_t> UnionOfIndices(std::span<const RowTerm> terms) {
  std::vector<int64_t> indices;
  std::vector<ptrdiff_t> ends = {0};
  for (const RowTerm& term : terms) {
    const std::span<const int64_t> sent = term.rows->indices();
    indices.insert(indices.end(), sent.begin(), sent.end());
    ends.push_back(std::ssize(indices));
  }
  // Each term's indices are sorted already, so neighbouring runs are merged in pairs.
  for (size_t runs = 1; runs < terms.size(); runs *= 2) {
    for (size_t first = 0; first + runs < terms.size(); first += 2 * runs) {
      std::inplace_merge(indices.begin() + ends[first], indices.begin() + ends[first + runs],
                         indices.begin() + ends[std::min(first + 2 * runs, terms.size())]);
    }
  }
  indices.erase(std::ranges::unique(indices).begin(), indices.end());
  return indices;
}

double SquaresOf(const Layout::Entry& dense, const SentRows& rows) {
  if (rows.count == 0 || rows.width == 0) return 0;
  const uint64_t reals = IsComplex(dense.spec.dtype) ? 2 : 1;
  ValueReader reader(rows.values.get(), {RealType(rows.format.dtype), rows.format.encoding},
                     rows.count * rows.width * reals);
  // Only the first and the last row can reach beyond a shard's part.
  const RowGrid grid(dense, rows.width);
  const RowGrid::Overlap last = grid.Clip(rows.indices().back());
  const uint64_t stop = ((rows.count - 1) * rows.width + last.in_row + last.count) * reals;
  double squares = 0;
  for (uint64_t at = grid.Clip(rows.indices().front()).in_row * reals; at < stop;) {
    std::span<const double> values = reader.From(at);
    values = values.first(std::min<uint64_t>(values.size(), stop - at));
    squares += std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
    at += values.size();
  }
  return squares;
}

double AddRows(const Layout::Entry& dense, std::span<const RowTerm> terms, bool as_mean,
               const RowSum& sum) {
  return RealType(SumType(dense.spec.dtype)) == DataType::kFloat64
             ? AddTerms<double>(dense, terms, as_mean, sum)
             : AddTerms<float>(dense, terms, as_mean, sum);
}

}  // namespace gradwire::server
