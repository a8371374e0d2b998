#include "common/codec/sum.h"

#include <array>
#include <numeric>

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

// Adds the addends to one tile, or with `sets` overwrites it. `decode(wire, first, lanes)` returns
// one vector of an addend's part of the tile. The addends are read side by side, because several
// streams draw more from memory than one does.
template <class Decode>
HWY_INLINE void Accumulate(std::span<const Addend> addends, bool sets, size_t count,
                           std::byte* tile, const Decode& decode) {
  const Floats floats;
  const auto begin = [&](size_t first, size_t lanes) HWY_ATTR {
    // Unlike 0, -0 leaves even the sign of a zero unchanged.
    return sets ? hn::Set(floats, -0.0F) : Read(floats, tile, first, lanes);
  };
  const auto add = [&](auto sum, const Addend& addend, size_t first, size_t lanes) HWY_ATTR {
    return hn::Add(sum, hn::Mul(decode(addend.wire, first, lanes), hn::Set(floats, addend.weight)));
  };
  const size_t width = hn::Lanes(floats);
  size_t done = 0;
  for (; done + 4 * width <= count; done += 4 * width) {
    auto a = begin(done, width);
    auto b = begin(done + width, width);
    auto c = begin(done + 2 * width, width);
    auto d = begin(done + 3 * width, width);
    for (const Addend& addend : addends) {
      a = add(a, addend, done, width);
      b = add(b, addend, done + width, width);
      c = add(c, addend, done + 2 * width, width);
      d = add(d, addend, done + 3 * width, width);
    }
    Write(a, floats, tile, done, width);
    Write(b, floats, tile, done + width, width);
    Write(c, floats, tile, done + 2 * width, width);
    Write(d, floats, tile, done + 3 * width, width);
  }
  ForEachVector(floats, count - done, [&](size_t first, size_t lanes) HWY_ATTR {
    auto sum = begin(done + first, lanes);
    for (const Addend& addend : addends) sum = add(sum, addend, done + first, lanes);
    Write(sum, floats, tile, done + first, lanes);
  });
}

// Calls Accumulate for addends of one format, and for the tile that begins at element `start`.
HWY_FLATTEN void AddToTile(std::span<const Addend> addends, bool sets, size_t start, size_t count,
                           std::byte* tile) {
  const Floats floats;
  const hn::Rebind<hwy::float16_t, Floats> halves;
  const Format format = addends.front().format;
  const auto add_plain = [&](auto stored, const auto& widen) HWY_ATTR {
    Accumulate(addends, sets, count, tile,
               [&](const std::byte* wire, size_t first, size_t lanes)
                   HWY_ATTR { return widen(Read(stored, wire, start + first, lanes)); });
  };
  const auto add_blocks = [&](auto stored, const auto& widen) HWY_ATTR {
    const size_t block = start / kBlockElements * format.unit_bytes();
    Accumulate(addends, sets, count, tile,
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

double SumTiles(std::span<const Addend> addends, float divisor, size_t count, float* sum) {
  const Floats floats;
  // Each position in a tile has its own total, so that no result depends on the vectors' width.
  alignas(64) std::array<float, kTile> squares;
  const std::span used = std::span(squares).first(std::min(count, kTile));
  std::ranges::fill(used, 0);
  auto* totals = reinterpret_cast<std::byte*>(squares.data());
  for (size_t start = 0; start < count; start += kTile) {
    const size_t length = std::min(kTile, count - start);
    auto* tile = reinterpret_cast<std::byte*>(sum + start);
    for (size_t first = 0, next = 0; first < addends.size(); first = next) {
      while (next < addends.size() && addends[next].format == addends[first].format) ++next;
      AddToTile(addends.subspan(first, next - first), first == 0, start, length, tile);
    }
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
  return std::accumulate(used.begin(), used.end(), 0.0);
}

}  // namespace
}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {
namespace {

HWY_EXPORT(SumTiles);

}  // namespace

double WeightedSum(std::span<const Addend> addends, float divisor, size_t count, float* sum) {
  return HWY_DYNAMIC_DISPATCH(SumTiles)(addends, divisor, count, sum);
}

}  // namespace gradwire
#endif
