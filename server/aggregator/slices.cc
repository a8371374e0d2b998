#include "server/aggregator/slices.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>

#include <algorithm>
#include <cmath>

#include "server/aggregator/device.h"

namespace gradwire::server {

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
          (reduction.parameter && slices.back().gradient_elements > 0 &&
           slices.back().gradient_type != type)) {
        slices.emplace_back();
      }
      Slice& slice = slices.back();
      slice.pieces.push_back({index, static_cast<int64_t>(first), static_cast<int64_t>(count),
                              slice.gradient_elements});
      slice.elements += count;
      if (reduction.parameter) {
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

void Sum(DeviceStream& stream, const Reduction& reduction, const Piece& piece, at::Tensor sum) {
  // Scale the weights by a power of two so that they total at most 1. Unlike dividing each by the
  // total, this is exact, and it still keeps the partial sums of a mean from overflowing.
  int exponent = 0;
  double divisor = std::frexp(reduction.divisor.value_or(1), &exponent);
  if (divisor == 0.5) {
    divisor = 1;
    --exponent;
  }
  for (const Term& term : reduction.terms) {
    const at::Tensor values = stream.Load(term.wire + term.format.Bytes(piece.first), term.format,
                                          piece.count, sum.scalar_type());
    const double weight = std::ldexp(term.weight, -exponent);
    if (&term == &reduction.terms.front()) {
      // The overload that takes a plain number would allocate a temporary tensor.
      at::mul_out(sum, values, at::native::wrapped_scalar_tensor(weight));
    } else {
      sum.add_(values, weight);
    }
  }
  if (divisor != 1) stream.Divide(sum, divisor);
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

double Norm(const at::Tensor& values) {
  const auto norm = at::linalg_vector_norm(values).item<double>();
  // Outside this range, the squares of float32 values may have overflowed or underflowed.
  if (norm > 1e-12 && norm < 1e18) return norm;
  const at::Tensor largest = at::linalg_vector_norm(values, INFINITY);
  const auto peak = largest.item<double>();
  if (peak == 0 || !std::isfinite(peak)) return peak;
  // Divide by the tensor, because CUDA would take a plain number's reciprocal, which may overflow.
  return peak * at::linalg_vector_norm(values.to(at::kDouble).div(largest)).item<double>();
}

}  // namespace gradwire::server
