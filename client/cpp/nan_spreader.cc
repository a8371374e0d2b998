#include "client/cpp/nan_spreader.h"

#include <algorithm>
#include <cmath>

#include "common/codec/codec.h"

namespace gradwire::internal {
namespace {

bool MustBeFinite(const TensorView& tensor) {
  return IsFloatOrComplex(tensor.spec.dtype) && !tensor.spec.is_buffer;
}

bool SpoilsContribution(const TensorView& tensor) {
  if (!MustBeFinite(tensor) || tensor.bytes.empty()) return false;
  const DataType real = RealType(tensor.spec.dtype);
  return std::isinf(PeakMagnitude({real}, tensor.bytes.data(), tensor.bytes.size() / SizeOf(real)));
}

}  // namespace

std::span<const TensorView> NanSpreader::Spread(std::span<const TensorView> tensors,
                                                size_t shards) {
  if (shards == 1 || std::ranges::none_of(tensors, SpoilsContribution)) return tensors;
  size_t largest = 0;
  for (const TensorView& tensor : tensors) largest = std::max(largest, tensor.bytes.size());
  // These bytes are a NaN in every float type.
  nans_.assign(largest, std::byte{0xff});
  views_.assign(tensors.begin(), tensors.end());
  for (TensorView& view : views_) {
    if (MustBeFinite(view)) view.bytes = std::span(nans_).first(view.bytes.size());
  }
  return views_;
}

}  // namespace gradwire::internal
