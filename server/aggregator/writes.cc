#include "server/aggregator/writes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "server/aggregator/element_types.h"
#include "server/aggregator/votes.h"

namespace gradwire::server {
namespace {

// Workers usually write identical values, which one memcmp per block of this size detects.
constexpr size_t kBlockBytes = 16384;

template <typename T>
void MergeBlock(const Reduction& writes, size_t offset, size_t size) {
  const auto values = [&](const std::byte* tensor) {
    return reinterpret_cast<const T*>(tensor + offset);
  };
  const T* current = values(writes.current);
  T* output = reinterpret_cast<T*>(writes.output + offset);
  const size_t count = size / sizeof(T);
  const T* first = values(writes.terms.front().wire);
  const auto as_first = [&](const Term& term) {
    return std::memcmp(values(term.wire), first, size) == 0;
  };
  if (std::ranges::all_of(writes.terms, as_first)) {
    for (size_t i = 0; i < count; ++i) {
      // Read the value only once, because the worker may be changing it.
      const T value = first[i];
      output[i] = std::isnan(static_cast<double>(value)) ? current[i] : value;
    }
    return;
  }
  for (size_t i = 0; i < count; ++i) {
    const auto before = static_cast<double>(current[i]);
    double mean = before;
    double weight = 0;
    for (const Term& term : writes.terms) {
      const auto value = static_cast<double>(values(term.wire)[i]);
      if (std::isnan(value) || value == before) continue;
      // Use a running mean, so that a value that all writers share is kept exactly.
      const double share = term.weight / (weight + term.weight);
      mean = weight == 0 || value == mean ? value : mean * (1 - share) + value * share;
      weight += term.weight;
    }
    output[i] = static_cast<T>(mean);
  }
}

template <typename T>
void MergeFloats(const Reduction& writes, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += kBlockBytes)
    MergeBlock<T>(writes, offset, std::min(kBlockBytes, bytes - offset));
}

}  // namespace

void MergeWritesOnHost(const Reduction& writes) {
  const size_t bytes = writes.elements * SizeOf(writes.dtype);
  if (bytes == 0) return;
  if (writes.vote) return VoteOnWrites(writes, *writes.vote);
  if (IsFloatOrComplex(writes.dtype)) {
    return WithElementType(RealType(writes.dtype), [&]<typename T>(T /*type*/) {
      if constexpr (!std::is_integral_v<T>) MergeFloats<T>(writes, bytes);
    });
  }
  // Other tensors may hold packed or encoded values, which cannot be mixed between workers. Take
  // the whole tensor from the first worker that changed it.
  const auto first = std::ranges::find_if(writes.terms, [&](const Term& term) {
    return std::memcmp(term.wire, writes.current, bytes) != 0;
  });
  std::memmove(writes.output, first == writes.terms.end() ? writes.current : first->wire, bytes);
}

}  // namespace gradwire::server
