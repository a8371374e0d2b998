#include "server/aggregator/integers.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace gradwire::server {
namespace {

template <typename T>
void Combine(const Reduction& reduction, uint64_t first, uint64_t count) {
  const auto values = [&](const Term& term) {
    return reinterpret_cast<const T*>(term.wire) + first;
  };
  T* output = reinterpret_cast<T*>(reduction.output) + first;
  std::memmove(output, values(reduction.terms.front()), count * sizeof(T));
  const bool maximum = reduction.divisor || reduction.dtype == DataType::kBool;
  for (const Term& term : std::span(reduction.terms).subspan(1)) {
    std::transform(output, output + count, values(term), output, [&](T a, T b) {
      return maximum ? std::max(a, b)
                     : static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
    });
  }
}

}  // namespace

void CombineIntegers(const Reduction& reduction, uint64_t first, uint64_t count) {
  switch (reduction.dtype) {
    case DataType::kInt8:
      return Combine<int8_t>(reduction, first, count);
    case DataType::kInt16:
      return Combine<int16_t>(reduction, first, count);
    case DataType::kInt32:
      return Combine<int32_t>(reduction, first, count);
    case DataType::kInt64:
      return Combine<int64_t>(reduction, first, count);
    case DataType::kBool:
    case DataType::kUInt8:
      return Combine<uint8_t>(reduction, first, count);
    case DataType::kUInt16:
      return Combine<uint16_t>(reduction, first, count);
    case DataType::kUInt32:
      return Combine<uint32_t>(reduction, first, count);
    case DataType::kUInt64:
      return Combine<uint64_t>(reduction, first, count);
    default:
      throw std::logic_error("not an integer type");
  }
}

}  // namespace gradwire::server
