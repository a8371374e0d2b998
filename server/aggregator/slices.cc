#include "server/aggregator/slices.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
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
    divisor = std::frexp(reduction.divisor.value_or(1), &exponent);
    if (divisor != 0.5) return;
    divisor = 1;
    --exponent;
  }

  double WeightOf(const Term& term) const { return std::ldexp(term.weight, -exponent); }

  int exponent = 0;
  double divisor = 1;
};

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
         bool finite_only) {
  const Scaling scaling(reduction);
  for (const Term& term : reduction.terms) {
    at::Tensor values = stream.Load(term.wire + term.format.Bytes(piece.first), term.format,
                                    piece.count, sum.scalar_type());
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
                                    const Piece& piece, const at::Tensor& sums) {
  const auto kernel = device.options().sum;
  if (kernel == nullptr || device.has_own_memory() || sums.scalar_type() != at::kFloat)
    return std::nullopt;
  const Scaling scaling(reduction);
  c10::SmallVector<Addend, 16> addends;
  for (const Term& term : reduction.terms) {
    if (term.format == Format{DataType::kFloat64}) return std::nullopt;
    addends.push_back({term.wire + term.format.Bytes(piece.first), term.format,
                       static_cast<float>(scaling.WeightOf(term))});
  }
  return kernel(addends, static_cast<float>(scaling.divisor), piece.count,
                static_cast<float*>(sums.data_ptr()) + piece.offset);
}

void MakeFinite(DeviceStream& stream, const Reduction& reduction, const Piece& piece,
                const at::Tensor& sum) {
  const double largest = LargestOf(reduction.dtype);
  if (at::linalg_vector_norm(sum, INFINITY).item<double>() <= largest) return;
  Sum(stream, reduction, piece, sum, /*finite_only=*/true);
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
