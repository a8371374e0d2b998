#include "server/aggregator/packing.h"

#include <ATen/ops/empty.h>

#include <cstring>

namespace gradwire::server {
namespace {

constexpr int64_t kFewestUnpacked = 2048;
// ATen's kernels finish any other length with scalar code, which may round differently. An
// element's result would then depend on its neighbours, and so on how a model is sharded.
constexpr int64_t kVectorMultiple = 32;

}  // namespace

bool ShouldPack(const Piece& piece) {
  return piece.count < kFewestUnpacked || piece.count % kVectorMultiple != 0;
}

at::Tensor Pack(std::span<Piece* const> pieces, at::ScalarType type,
                c10::function_ref<const std::byte*(const Piece&)> source) {
  int64_t count = 0;
  for (const Piece* piece : pieces) count += piece->count;
  at::Tensor packed =
      at::empty({(count + kVectorMultiple - 1) / kVectorMultiple * kVectorMultiple}, type);
  const size_t size = at::elementSize(type);
  auto* next = static_cast<std::byte*>(packed.data_ptr());
  for (const Piece* piece : pieces) {
    std::memcpy(next, source(*piece), piece->count * size);
    next += piece->count * size;
  }
  // The padding repeats the last value, so that it overflows only if that value does.
  for (; count < packed.numel(); ++count, next += size) std::memcpy(next, next - size, size);
  return packed;
}

void Unpack(const at::Tensor& packed, std::span<Piece* const> pieces,
            c10::function_ref<std::byte*(const Piece&)> target) {
  const size_t size = packed.itemsize();
  const auto* next = static_cast<const std::byte*>(packed.data_ptr());
  for (const Piece* piece : pieces) {
    std::memcpy(target(*piece), next, piece->count * size);
    next += piece->count * size;
  }
}

}  // namespace gradwire::server
