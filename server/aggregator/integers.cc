#include "server/aggregator/integers.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <type_traits>

#include "server/aggregator/element_types.h"

namespace gradwire::server {
namespace {

template <typename T>
void CombineAs(const Reduction& reduction, uint64_t first, uint64_t count) {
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
  WithElementType(reduction.dtype, [&]<typename T>(T /*type*/) {
    if constexpr (std::is_integral_v<T>) {
      CombineAs<T>(reduction, first, count);
    } else {
      throw std::logic_error("not an integer type");
    }
  });
}

}  // namespace gradwire::server
