#include "common/codec/sum.h"

#include <array>
#include <numeric>
#include <vector>

#include "common/codec/targets.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/codec/sum.cc"
#include "hwy/foreach_target.h"
// These headers must come after foreach_target.h.
#include "common/codec/kernels-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace {

// The sum is finished a tile at a time, so that it is still in the L1 cache for its squares.
constexpr size_t kTile = 256;
static_assert(kBlockElements % kTile == 0);

using Floats = hn::ScalableTag<float>;

// Returns this thread's scratch memory, with room for `count` floats.
float* ScratchFloats(size_t count) {
  constexpr size_t kAlignment = 64;
  thread_local std::vector<float> scratch;
  if (scratch.size() < count + kAlignment) scratch.resize(count + kAlignment);
  const size_t skipped = -reinterpret_cast<uintptr_t>(scratch.data()) % kAlignment / sizeof(float);
  return &scratch[skipped];
}

// Adds the addends to one tile, or with `sets` overwrites it, and adds to their running `squares`.
// `decode(wire, first, lanes)` returns one vector of an addend's part of the tile, with zeros in
// the other lanes. The addends are read side by side, because several streams draw more from memory
// than one does.
template <class Decode>
HWY_INLINE void Accumulate(std::span<const Addend> addends, bool sets, size_t count,
                           std::byte* tile, float* squares, const Decode& decode) {
  const Floats floats;
  const size_t width = hn::Lanes(floats);
  const auto begin = [&](size_t first, size_t lanes) HWY_ATTR {
    // Unlike 0, -0 leaves even the sign of a zero unchanged.
    return sets ? hn::Set(floats, -0.0F) : Read(floats, tile, first, lanes);
  };
  const auto add = [&](auto& sum, auto& own_squares, const Addend& addend, size_t first,
                       size_t lanes) HWY_ATTR {
    const auto values = decode(addend.wire, first, lanes);
    sum = hn::Add(sum, hn::Mul(values, hn::Set(floats, addend.weight)));
    own_squares = hn::MulAdd(values, values, own_squares);
  };
  size_t done = 0;
  for (; done + 4 * width <= count; done += 4 * width) {
    auto a = begin(done, width);
    auto b = begin(done + width, width);
    auto c = begin(done + 2 * width, width);
    auto d = begin(done + 3 * width, width);
    float* running = squares;
    for (const Addend& addend : addends) {
      auto own = hn::Zero(floats);
      add(a, own, addend, done, width);
      add(b, own, addend, done + width, width);
      add(c, own, addend, done + 2 * width, width);
      add(d, own, addend, done + 3 * width, width);
      hn::StoreU(hn::Add(hn::LoadU(floats, running), own), floats, running);
      running += width;
    }
    Write(a, floats, tile, done, width);
    Write(b, floats, tile, done + width, width);
    Write(c, floats, tile, done + 2 * width, width);
    Write(d, floats, tile, done + 3 * width, width);
  }
  ForEachVector(floats, count - done, [&](size_t first, size_t lanes) HWY_ATTR {
    auto sum = begin(done + first, lanes);
    float* running = squares;
    for (const Addend& addend : addends) {
      auto own = hn::LoadU(floats, running);
      add(sum, own, addend, done + first, lanes);
      hn::StoreU(own, floats, running);
      running += width;
    }
    Write(sum, floats, tile, done + first, lanes);
  });
}

// Calls Accumulate for addends of one format, and for the tile that begins at element `start`.
HWY_FLATTEN void AddToTile(std::span<const Addend> addends, bool sets, size_t start, size_t count,
                           std::byte* tile, float* squares) {
  const Floats floats;
  const hn::Rebind<hwy::float16_t, Floats> halves;
  const Format format = addends.front().format;
  const auto add_plain = [&](auto stored, const auto& widen) HWY_ATTR {
    Accumulate(addends, sets, count, tile, squares,
               [&](const std::byte* wire, size_t first, size_t lanes)
                   HWY_ATTR { return widen(Read(stored, wire, start + first, lanes)); });
  };
  const auto add_blocks = [&](auto stored, const auto& widen) HWY_ATTR {
    const size_t block = start / kBlockElements * format.unit_bytes();
    Accumulate(addends, sets, count, tile, squares,
               [&](const std::byte* wire, size_t first, size_t lanes) HWY_ATTR {
                 float scale = 0;
                 std::memcpy(&scale, wire + block, kScaleBytes);
                 const auto values = Read(stored, wire + block + kScaleBytes,
                                          start % kBlockElements + first, lanes);
                 return hn::Mul(widen(values), hn::Set(floats, scale));
               });
  };
  const auto widen_halves = [&](auto values) HWY_ATTR { return Widen(floats, values); };
  if (format.encoding == Encoding::kFp16) {
    add_blocks(halves, widen_halves);
  } else if (format.encoding == Encoding::kInt8) {
    add_blocks(hn::Rebind<int8_t, Floats>(),
               [&](auto values) HWY_ATTR { return WidenInt8(floats, values); });
  } else if (format.encoding == Encoding::kBf16 || format.dtype == DataType::kBFloat16) {
    add_plain(hn::Rebind<uint16_t, Floats>(),
              [&](auto values) HWY_ATTR { return WidenBf16(floats, values); });
  } else if (format.dtype == DataType::kFloat16) {
    add_plain(halves, widen_halves);
  } else {
    add_plain(floats, [](auto values) HWY_ATTR { return values; });
  }
}

// Calls `fill(start, length, tile)` for each tile of `result`, and divides the tile by
// `divisor`. `fill` adds to `squares`, which has one vector for each addend. Returns the sum of the
// results' squares.
template <class Fill>
HWY_INLINE double FillTiles(std::span<const Addend> addends, float divisor, size_t count,
                            float* result, float* squares, const Fill& fill) {
  const Floats floats;
  const size_t width = hn::Lanes(floats);
  std::fill_n(squares, addends.size() * width, 0);
  // Each position in a tile has its own total, so that no result depends on the vectors' width.
  alignas(64) std::array<float, kTile> of_results;
  const std::span used = std::span(of_results).first(std::min(count, kTile));
  std::ranges::fill(used, 0);
  auto* totals = reinterpret_cast<std::byte*>(of_results.data());
  for (size_t start = 0; start < count; start += kTile) {
    const size_t length = std::min(kTile, count - start);
    auto* tile = reinterpret_cast<std::byte*>(result + start);
    fill(start, length, tile);
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      auto values = Read(floats, tile, first, lanes);
      if (divisor != 1) {
        values = hn::Div(values, hn::Set(floats, divisor));
        Write(values, floats, tile, first, lanes);
      }
      Write(hn::Add(Read(floats, totals, first, lanes), hn::Mul(values, values)), floats, totals,
            first, lanes);
    });
  }
  for (size_t i = 0; i < addends.size(); ++i) {
    if (addends[i].squares != nullptr)
      *addends[i].squares += hn::ReduceSum(floats, hn::LoadU(floats, squares + i * width));
  }
  return std::accumulate(used.begin(), used.end(), 0.0);
}

double SumTiles(std::span<const Addend> addends, float divisor, size_t count, float* sum) {
  const size_t width = hn::Lanes(Floats());
  float* squares = ScratchFloats(addends.size() * width);
  const auto fill = [&](size_t start, size_t length, std::byte* tile) HWY_ATTR {
    for (size_t first = 0, next = 0; first < addends.size(); first = next) {
      while (next < addends.size() && addends[next].format == addends[first].format) ++next;
      AddToTile(addends.subspan(first, next - first), first == 0, start, length, tile,
                squares + first * width);
    }
  };
  return FillTiles(addends, divisor, count, sum, squares, fill);
}

// Sorts each of the first `length` columns of `count` rows, which are a tile apart and hold no NaN.
// This is Batcher's merge exchange, a sorting network for any number of inputs.
void SortColumns(float* rows, size_t count, size_t length) {
  const Floats floats;
  const auto order = [&](float* low, float* high) HWY_ATTR {
    for (size_t i = 0; i < length; i += hn::Lanes(floats)) {
      const auto a = hn::LoadU(floats, low + i);
      const auto b = hn::LoadU(floats, high + i);
      hn::StoreU(hn::Min(a, b), floats, low + i);
      hn::StoreU(hn::Max(a, b), floats, high + i);
    }
  };
  const size_t top = std::bit_ceil(count) / 2;
  for (size_t bit = top; bit > 0; bit /= 2) {
    for (size_t q = top, distance = bit, wanted = 0; distance > 0;
         distance = q - bit, q /= 2, wanted = bit) {
      for (size_t i = 0; i + distance < count; ++i) {
        if ((i & bit) == wanted) order(rows + i * kTile, rows + (i + distance) * kTile);
      }
    }
  }
}

double TrimTiles(std::span<const Addend> addends, size_t zeros, size_t trim, size_t count,
                 float* mean) {
  const Floats floats;
  const size_t width = hn::Lanes(floats);
  const size_t votes = addends.size() + zeros;
  float* rows = ScratchFloats(votes * kTile + addends.size() * width);
  float* squares = rows + votes * kTile;
  const auto fill = [&](size_t start, size_t length, std::byte* tile) HWY_ATTR {
    for (size_t i = 0; i < addends.size(); ++i) {
      float* row = rows + i * kTile;
      AddToTile(addends.subspan(i, 1), true, start, length, reinterpret_cast<std::byte*>(row),
                squares + i * width);
      // Only a NaN among the values makes their squares NaN, so most rows need no second look.
      if (hn::AllFalse(floats, hn::IsNaN(hn::LoadU(floats, squares + i * width)))) continue;
      std::replace_if(row, row + length, [](float value) { return std::isnan(value); }, INFINITY);
    }
    std::fill(rows + addends.size() * kTile, squares, 0.0F);
    SortColumns(rows, votes, length);
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      // Starting from +0 hides which of two zeros a processor takes for the lower.
      auto sum = hn::Zero(floats);
      for (size_t i = trim; i + trim < votes; ++i)
        sum = hn::Add(sum, hn::LoadU(floats, rows + i * kTile + first));
      Write(sum, floats, tile, first, lanes);
    });
  };
  return FillTiles(addends, static_cast<float>(votes - 2 * trim), count, mean, squares, fill);
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {
namespace {

HWY_EXPORT(SumTiles);
HWY_EXPORT(TrimTiles);

}  // namespace

double WeightedSum(std::span<const Addend> addends, float divisor, size_t count, float* sum) {
  return HWY_DYNAMIC_DISPATCH(SumTiles)(addends, divisor, count, sum);
}

double TrimmedMean(std::span<const Addend> addends, size_t zeros, size_t trim, size_t count,
                   float* mean) {
  return HWY_DYNAMIC_DISPATCH(TrimTiles)(addends, zeros, trim, count, mean);
}

}  // namespace gradwire
#endif
