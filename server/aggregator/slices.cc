#include "server/aggregator/slices.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/sum.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "server/aggregator/device.h"

namespace gradwire::server {
namespace {

// Splits a divisor into a power of two that scales the weights so that they total at most 1, and
// the rest. Unlike dividing each weight by the total, this is exact, and it still keeps the partial
// sums of a mean from overflowing.
struct Scaling {
  explicit Scaling(const Reduction& reduction) {
    divisor = std::frexp(reduction.vote ? 1 : reduction.divisor.value_or(1), &exponent);
    if (divisor != 0.5) return;
    divisor = 1;
    --exponent;
  }

  double WeightOf(const Term& term) const { return std::ldexp(term.weight, -exponent); }

  int exponent = 0;
  double divisor = 1;
};

// A sort needs several times the memory of its input, so it takes about this many values at once.
constexpr int64_t kSortedAtOnce = 1 << 19;

// Sets `mean` to the trimmed mean of the piece's terms. ATen sorts a NaN above everything else.
void TrimBySorting(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                   const at::Tensor& mean, SeatSquares* squares, Vote vote) {
  constexpr auto kBlock = static_cast<int64_t>(kBlockElements);
  const auto votes = static_cast<int64_t>(reduction.terms.size() + vote.absent);
  const int64_t kept = votes - 2 * int64_t{vote.trim};
  const int64_t step = std::max<int64_t>(kSortedAtOnce / votes / kBlock, 1) * kBlock;
  for (int64_t done = 0; done < piece.count; done += step) {
    const int64_t count = std::min(step, piece.count - done);
    const at::Tensor rows = mean.new_zeros({votes, count});
    int64_t next = 0;
    for (const Term& term : reduction.terms) {
      const at::Tensor row = rows[next++];
      row.copy_(stream.Load(term.wire + term.format.Bytes(piece.first + done), term.format, count,
                            mean.scalar_type()));
      if (squares != nullptr) squares->Add(term, row);
      if (term.weight != 1) row.mul_(term.weight);
    }
    at::Tensor part = mean.narrow(0, done, count);
    at::sum_out(part, std::get<0>(rows.sort(0)).narrow(0, vote.trim, kept), 0);
  }
  if (kept > 1) stream.Divide(mean, static_cast<double>(kept));
}

}  // namespace

std::vector<uint64_t> CountFloatsPerElement(const std::vector<Reduction>& reductions) {
  std::vector<uint64_t> counts;
  counts.reserve(reductions.size());
  for (const Reduction& reduction : reductions) counts.push_back(FloatsPerElement(reduction.dtype));
  return counts;
}

std::vector<Reduction> AsReal(std::vector<Reduction> reductions) {
  for (Reduction& reduction : reductions) {
    reduction.elements *= FloatsPerElement(reduction.dtype);
    reduction.dtype = RealType(reduction.dtype);
    for (Term& term : reduction.terms) term.format.dtype = RealType(term.format.dtype);
  }
  return reductions;
}

std::vector<Slice> CutIntoSlices(const std::vector<Reduction>& reductions, uint64_t capacity) {
  std::vector<Slice> slices;
  for (size_t index = 0; index < reductions.size(); ++index) {
    const Reduction& reduction = reductions[index];
    const at::ScalarType type = ScalarTypeOf(SumType(reduction.dtype));
    for (uint64_t first = 0; first < reduction.elements;) {
      const uint64_t count = std::min(capacity, reduction.elements - first);
      if (slices.empty() || slices.back().elements + count > capacity ||
          (IsGradient(reduction) && slices.back().gradient_elements > 0 &&
           slices.back().gradient_type != type)) {
        slices.emplace_back();
      }
      Slice& slice = slices.back();
      slice.pieces.push_back({index, static_cast<int64_t>(first), static_cast<int64_t>(count),
                              slice.gradient_elements});
      slice.elements += count;
      if (IsGradient(reduction)) {
        slice.gradient_elements += static_cast<int64_t>(count);
        slice.gradient_type = type;
      }
      first += count;
    }
  }
  return slices;
}

Reduction Narrowed(Reduction reduction, const Presence& presence) {
  std::erase_if(reduction.terms,
                [&](const Term& term) { return term.seat && !presence.seats[*term.seat]; });
  if (!reduction.divisor) return reduction;
  double weight = 0;
  for (const Term& term : reduction.terms) weight += term.weight;
  reduction.divisor = reduction.is_buffer ? weight : presence.weight;
  return reduction;
}

void Sum(DeviceStream& stream, const Reduction& reduction, const Piece& piece, at::Tensor sum,
         SeatSquares* squares, bool finite_only) {
  if (reduction.vote) return TrimBySorting(stream, reduction, piece, sum, squares, *reduction.vote);
  const Scaling scaling(reduction);
  for (const Term& term : reduction.terms) {
    at::Tensor values = stream.Load(term.wire + term.format.Bytes(piece.first), term.format,
                                    piece.count, sum.scalar_type());
    if (squares != nullptr) squares->Add(term, values);
    // Copy first, because nan_to_num may read a value more than once.
    if (finite_only && term.seat) values = values.clone().nan_to_num_(0, 0, 0);
    const double weight = scaling.WeightOf(term);
    if (&term == &reduction.terms.front()) {
      // The overload that takes a plain number would allocate a temporary tensor.
      at::mul_out(sum, values, at::native::wrapped_scalar_tensor(weight));
    } else {
      sum.add_(values, weight);
    }
  }
  if (scaling.divisor != 1) stream.Divide(sum, scaling.divisor);
}

std::optional<double> SumWithKernel(const Device& device, const Reduction& reduction,
                                    const Piece& piece, const at::Tensor& sums,
                                    SeatSquares& squares) {
  const AggregatorOptions& kernels = device.options();
  const std::optional<Vote>& vote = reduction.vote;
  const bool has_kernel = vote ? kernels.trimmed_mean != nullptr : kernels.sum != nullptr;
  if (!has_kernel || device.has_own_memory() || sums.scalar_type() != at::kFloat)
    return std::nullopt;
  const Scaling scaling(reduction);
  c10::SmallVector<Addend, 16> addends;
  for (const Term& term : reduction.terms) {
    if (term.format == Format{DataType::kFloat64}) return std::nullopt;
    addends.push_back({term.wire + term.format.Bytes(piece.first), term.format,
                       static_cast<float>(scaling.WeightOf(term)), squares.TotalOf(term)});
  }
  float* result = static_cast<float*>(sums.data_ptr()) + piece.offset;
  if (vote) return kernels.trimmed_mean(addends, vote->absent, vote->trim, piece.count, result);
  return kernels.sum(addends, static_cast<float>(scaling.divisor), piece.count, result);
}

void MendSeatSquares(DeviceStream& stream, const std::vector<Reduction>& reductions, Slice& slice) {
  const auto is_infinite = [](double squares) { return std::isinf(squares); };
  if (std::ranges::none_of(slice.seat_squares, is_infinite)) return;
  std::vector<double> exact(slice.seat_squares.size());
  for (const Piece& piece : slice.pieces) {
    const Reduction& reduction = piece.narrowed ? *piece.narrowed : reductions[piece.reduction];
    if (piece.idle || !IsGradient(reduction)) continue;
    for (const Term& term : reduction.terms) {
      if (!term.seat || !is_infinite(slice.seat_squares[*term.seat])) continue;
      const at::Tensor values = stream.Load(term.wire + term.format.Bytes(piece.first), term.format,
                                            piece.count, at::kDouble);
      exact[*term.seat] += std::pow(at::linalg_vector_norm(values).item<double>(), 2);
    }
  }
  for (size_t seat = 0; seat < exact.size(); ++seat) {
    // A small result means that the worker has changed its shared memory since the first reading.
    // Its norm then stays infinite.
    if (exact[seat] > std::numeric_limits<float>::max() / 2) slice.seat_squares[seat] = exact[seat];
  }
}

void MakeFinite(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                const at::Tensor& sum) {
  const double largest = LargestOf(reduction.dtype);
  if (at::linalg_vector_norm(sum, INFINITY).item<double>() <= largest) return;
  Sum(stream, reduction, piece, sum, nullptr, /*finite_only=*/true);
  if (!reduction.may_overflow) sum.nan_to_num_(0).clamp_(-largest, largest);
}

void LeaveOutNonFinite(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                       const at::Tensor& mean) {
  if (std::isfinite(mean.sum().item<double>())) return;
  const auto load = [&](const std::byte* wire, Format format) {
    return stream.Load(wire + format.Bytes(piece.first), format, piece.count, mean.scalar_type());
  };
  const at::Tensor total = mean.new_zeros({piece.count});
  const at::Tensor weight = mean.new_zeros({piece.count});
  for (const Term& term : reduction.terms) {
    const at::Tensor values = load(term.wire, term.format);
    const double share = term.weight / reduction.divisor.value_or(1);
    total.add_(values.nan_to_num(0, 0, 0), share);
    weight.add_(values.isfinite(), share);
  }
  at::Tensor otherwise = mean;
  if (reduction.current != nullptr) {
    const at::Tensor current = load(reduction.current, {reduction.dtype});
    otherwise = reduction.from_everyone ? current.where(mean.isnan(), mean) : current;
  }
  mean.copy_(mean.where(mean.isfinite(), total.div(weight).where(weight.gt(0), otherwise)));
}

double Norm(const at::Tensor& values, std::optional<double> squares) {
  const double norm = squares ? std::sqrt(*squares) : at::linalg_vector_norm(values).item<double>();
  // Outside this range, the squares of float32 values may have overflowed or underflowed.
  if (norm > 1e-12 && norm < 1e18) return norm;
  const at::Tensor largest = at::linalg_vector_norm(values, INFINITY);
  const auto peak = largest.item<double>();
  if (peak == 0 || !std::isfinite(peak)) return peak;
  // Divide by the tensor, because CUDA would take a plain number's reciprocal, which may overflow.
  return peak * at::linalg_vector_norm(values.to(at::kDouble).div(largest)).item<double>();
}

double LargestOf(DataType dtype) {
  if (dtype == DataType::kFloat16) return kLargestHalf;
  if (dtype == DataType::kBFloat16) return std::numeric_limits<c10::BFloat16>::max();
  if (dtype == DataType::kFloat32) return std::numeric_limits<float>::max();
  return std::numeric_limits<double>::max();
}

}  // namespace gradwire::server
