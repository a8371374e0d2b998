// The float32 kernels behind codec.h. Highway includes this once for each instruction set.
#if defined(GRADWIRE_CODEC_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADWIRE_CODEC_KERNELS_INL_H
#undef GRADWIRE_CODEC_KERNELS_INL_H
#else
#define GRADWIRE_CODEC_KERNELS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/codec/format.h"
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr int32_t kInfinityBits = 0x7F800000;

// Calls `step(first, lanes)` for each vector of elements. Only the last vector can be partial.
// Inside the loop `lanes` is a constant, so Read and Write compile to full loads and stores there.
template <class D, class Step>
HWY_INLINE void ForEachVector(D d, size_t count, const Step& step) {
  const size_t lanes = hn::Lanes(d);
  size_t first = 0;
  for (; first + lanes <= count; first += lanes) step(first, lanes);
  if (first < count) step(first, count - first);
}

// Loads `lanes` elements. It loads them as bytes, because a chunk may be cut inside an element,
// which leaves `base` unaligned.
template <class D>
HWY_INLINE hn::Vec<D> Read(D d, const std::byte* base, size_t first, size_t lanes) {
  const hn::Repartition<uint8_t, D> bytes;
  const auto* from = reinterpret_cast<const uint8_t*>(base) + first * sizeof(hn::TFromD<D>);
  return hn::BitCast(d, lanes == hn::Lanes(d)
                            ? hn::LoadU(bytes, from)
                            : hn::LoadN(bytes, from, lanes * sizeof(hn::TFromD<D>)));
}

template <class D>
HWY_INLINE void Write(hn::Vec<D> value, D d, std::byte* base, size_t first, size_t lanes) {
  const hn::Repartition<uint8_t, D> bytes;
  auto* to = reinterpret_cast<uint8_t*>(base) + first * sizeof(hn::TFromD<D>);
  if (lanes == hn::Lanes(d)) {
    hn::StoreU(hn::BitCast(bytes, value), bytes, to);
  } else {
    hn::StoreN(hn::BitCast(bytes, value), bytes, to, lanes * sizeof(hn::TFromD<D>));
  }
}

// Returns the bit pattern of the largest magnitude. With the sign bit cleared, IEEE floats sort
// like integers, with infinity above all finite values and NaN above infinity.
template <typename Bits>
HWY_INLINE Bits PeakBits(const std::byte* values, size_t count) {
  const hn::ScalableTag<Bits> d;
  const auto mask = hn::Set(d, std::numeric_limits<Bits>::max());
  auto peak = hn::Zero(d);
  ForEachVector(d, count, [&](size_t first, size_t lanes) HWY_ATTR {
    peak = hn::Max(peak, hn::And(Read(d, values, first, lanes), mask));
  });
  return hn::ReduceMax(d, peak);
}

inline uint16_t PeakBits16(const std::byte* values, size_t n) {
  return PeakBits<int16_t>(values, n);
}
inline uint32_t PeakBits32(const std::byte* values, size_t n) {
  return PeakBits<int32_t>(values, n);
}
inline uint64_t PeakBits64(const std::byte* values, size_t n) {
  return PeakBits<int64_t>(values, n);
}

// Like PeakBits32, but ignores infinities and NaNs.
inline int32_t FinitePeakBits(const std::byte* values, size_t count) {
  const hn::ScalableTag<int32_t> d;
  auto peak = hn::Zero(d);
  ForEachVector(d, count, [&](size_t first, size_t lanes) HWY_ATTR {
    const auto bits = hn::And(Read(d, values, first, lanes), hn::Set(d, kMagnitudeMask));
    peak = hn::Max(peak, hn::IfThenElseZero(hn::Lt(bits, hn::Set(d, kInfinityBits)), bits));
  });
  return hn::ReduceMax(d, peak);
}

// The scalar FP16 path, for a block with values that are not finite or are at the very top of
// float32's range. Clamps the scaled finite values to +/-`largest`.
inline void EncodeExtremeBlock(const std::byte* plain, size_t count, float inverse_scale,
                               float largest, std::byte* halves) {
  for (size_t i = 0; i < count; ++i) {
    float value = 0;
    std::memcpy(&value, plain + i * sizeof value, sizeof value);
    uint16_t half = std::isnan(value) ? 0x7E00 : std::signbit(value) ? 0xFC00 : 0x7C00;
    if (std::isfinite(value)) {
      const float scaled = std::clamp(value * inverse_scale, -largest, largest);
      half = hwy::BitCastScalar<uint16_t>(hwy::F16FromF32(scaled));
    }
    std::memcpy(halves + i * sizeof half, &half, sizeof half);
  }
}

inline void EncodeFp16(const std::byte* plain, size_t count, std::byte* wire) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  constexpr int kTopExponent = 254;
  for (size_t done = 0; done < count; done += kBlockElements, wire += kFp16BlockBytes) {
    const std::byte* block = plain + done * sizeof(float);
    const size_t length = std::min<size_t>(kBlockElements, count - done);
    int exponent = PeakBits<int32_t>(block, length) >> 23;
    const bool extreme = exponent >= kTopExponent;
    if (extreme) exponent = FinitePeakBits(block, length) >> 23;
    // The scale puts the largest magnitude in [2^14, 2^15). There it cannot round up to infinity,
    // and values 2^28 times smaller keep their full precision.
    const int scale_exponent = std::max(exponent - 14, 1);
    const auto scale = std::bit_cast<float>(scale_exponent << 23);
    const auto inverse = std::bit_cast<float>((kTopExponent - scale_exponent) << 23);
    std::memcpy(wire, &scale, kScaleBytes);
    if (extreme) {
      // At float32's highest exponent, 2^15 times the scale would be infinite, so clamp to the
      // largest half below 2^15.
      const float largest = exponent == kTopExponent ? 32752 : kLargestHalf;
      EncodeExtremeBlock(block, length, inverse, largest, wire + kScaleBytes);
      continue;
    }
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      // The peak search left this block in the cache, so the memory bus is free to prefetch the
      // next one.
      hwy::Prefetch(block + (kBlockElements + first) * sizeof(float));
      const auto scaled = hn::Mul(Read(floats, block, first, lanes), hn::Set(floats, inverse));
      Write(hn::DemoteTo(halves, scaled), halves, wire + kScaleBytes, first, lanes);
    });
  }
}

// Whether `scale` is finite, and every finite half is still finite when multiplied by it.
inline bool BlockStaysFinite(const std::byte* halves, size_t count, float scale) {
  if (!std::isfinite(scale)) return false;
  for (size_t i = 0; i < count; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, halves + i * sizeof bits, sizeof bits);
    const bool finite = (bits & 0x7C00) != 0x7C00;
    if (finite && std::isinf(hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(bits)) * scale)) {
      return false;
    }
  }
  return true;
}

template <class D, class Halves>
HWY_INLINE hn::Vec<D> Widen(D floats, Halves halves) {
  const auto values = hn::PromoteTo(floats, halves);
  if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) return values;
  // Without a hardware conversion, Highway turns infinity and NaN into finite numbers above the
  // largest half. Setting all the exponent bits restores them.
  const auto special = hn::Gt(hn::Abs(values), hn::Set(floats, kLargestHalf));
  return hn::Or(values, hn::IfThenElseZero(special, hn::Inf(floats)));
}

template <class D, class Bytes>
HWY_INLINE hn::Vec<D> WidenInt8(D floats, Bytes bytes) {
  return hn::ConvertTo(floats, hn::PromoteTo(hn::Rebind<int32_t, D>(), bytes));
}

template <class D, class Bits>
HWY_INLINE hn::Vec<D> WidenBf16(D floats, Bits bits) {
  return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(hn::Rebind<uint32_t, D>(), bits)));
}

inline bool DecodeFp16(const std::byte* wire, size_t count, std::byte* plain) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  for (size_t done = 0; done < count; done += kBlockElements, wire += kFp16BlockBytes) {
    const size_t length = std::min<size_t>(kBlockElements, count - done);
    float scale = 0;
    std::memcpy(&scale, wire, kScaleBytes);
    const bool safe = std::isfinite(scale * kLargestHalf);
    if (!safe && !BlockStaysFinite(wire + kScaleBytes, length, scale)) return false;
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      hwy::Prefetch(wire + kFp16BlockBytes + 2 * first);
      const auto values = Widen(floats, Read(halves, wire + kScaleBytes, first, lanes));
      Write(hn::Mul(values, hn::Set(floats, scale)), floats, plain, done + first, lanes);
    });
  }
  return true;
}

inline void WidenHalves(const std::byte* narrow, size_t count, std::byte* wide) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  ForEachVector(floats, count, [&](size_t first, size_t lanes) HWY_ATTR {
    Write(Widen(floats, Read(halves, narrow, first, lanes)), floats, wide, first, lanes);
  });
}

// Converts float32 to float16 with no scale. Returns false if a finite value would become infinite.
inline bool NarrowToHalves(const std::byte* wide, size_t count, std::byte* narrow) {
  constexpr float kRoundsToInfinity = 65520;
  if (std::bit_cast<float>(FinitePeakBits(wide, count)) >= kRoundsToInfinity) return false;
  if (PeakBits<int32_t>(wide, count) >= kInfinityBits) {
    EncodeExtremeBlock(wide, count, 1, kLargestHalf, narrow);
    return true;
  }
  const hn::ScalableTag<float> floats;
  const hn::Rebind<hwy::float16_t, decltype(floats)> halves;
  ForEachVector(floats, count, [&](size_t first, size_t lanes) HWY_ATTR {
    Write(hn::DemoteTo(halves, Read(floats, wide, first, lanes)), halves, narrow, first, lanes);
  });
  return true;
}

inline float Int8Scale(float peak) {
  const float scale = std::max(peak / kLargestInt8, std::numeric_limits<float>::min());
  // The division may have rounded up, so that decoding 127 would overflow.
  return std::isinf(scale * kLargestInt8) ? std::nextafter(scale, 0.0F) : scale;
}

// Encodes one block. If `lost` is not null, it receives each value's rounding error as a float.
inline void EncodeInt8Block(const std::byte* block, size_t length, std::byte* wire,
                            std::byte* lost) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<int8_t, decltype(floats)> bytes;
  const float scale = Int8Scale(std::bit_cast<float>(FinitePeakBits(block, length)));
  std::memcpy(wire, &scale, kScaleBytes);
  const auto inverse = hn::Set(floats, 1 / scale);
  ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
    hwy::Prefetch(block + (kBlockElements + first) * sizeof(float));
    const auto values = Read(floats, block, first, lanes);
    const auto finite = hn::IsFinite(values);
    const auto steps = hn::NearestInt(
        hn::IfThenElse(finite, hn::Mul(values, inverse), hn::Set(floats, kInt8NotFinite)));
    Write(hn::DemoteTo(bytes, steps), bytes, wire + kScaleBytes, first, lanes);
    if (lost == nullptr) return;
    const auto sent = hn::Mul(hn::ConvertTo(floats, steps), hn::Set(floats, scale));
    Write(hn::IfThenElseZero(finite, hn::Sub(values, sent)), floats, lost, first, lanes);
  });
}

inline void EncodeInt8(const std::byte* plain, size_t count, std::byte* wire, float* residual) {
  const hn::ScalableTag<float> floats;
  for (size_t done = 0; done < count; done += kBlockElements, wire += kInt8BlockBytes) {
    const std::byte* block = plain + done * sizeof(float);
    const size_t length = std::min<size_t>(kBlockElements, count - done);
    if (residual == nullptr) {
      EncodeInt8Block(block, length, wire, nullptr);
      continue;
    }
    auto* owed = reinterpret_cast<std::byte*>(residual + done);
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      const auto values = Read(floats, block, first, lanes);
      const auto sum = hn::Add(values, Read(floats, owed, first, lanes));
      // Drop the residual wherever adding it would make a finite value infinite.
      Write(hn::IfThenElse(hn::IsFinite(sum), sum, values), floats, owed, first, lanes);
    });
    EncodeInt8Block(owed, length, wire, owed);
  }
}

// Returns the largest magnitude among INT8 values, which is 128 if any of them is kInt8NotFinite.
inline int PeakInt8(const std::byte* values, size_t count) {
  const hn::ScalableTag<int8_t> d;
  const hn::RebindToUnsigned<decltype(d)> magnitudes;
  auto peak = hn::Zero(magnitudes);
  ForEachVector(d, count, [&](size_t first, size_t lanes) HWY_ATTR {
    peak = hn::Max(peak, hn::BitCast(magnitudes, hn::Abs(Read(d, values, first, lanes))));
  });
  return hn::ReduceMax(magnitudes, peak);
}

inline bool DecodeInt8(const std::byte* wire, size_t count, std::byte* plain) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<int8_t, decltype(floats)> bytes;
  const auto not_a_number = hn::Set(floats, std::numeric_limits<float>::quiet_NaN());
  for (size_t done = 0; done < count; done += kBlockElements, wire += kInt8BlockBytes) {
    float scale = 0;
    std::memcpy(&scale, wire, kScaleBytes);
    if (!std::isfinite(scale * kLargestInt8)) return false;
    const size_t length = std::min<size_t>(kBlockElements, count - done);
    ForEachVector(floats, length, [&](size_t first, size_t lanes) HWY_ATTR {
      const auto steps = WidenInt8(floats, Read(bytes, wire + kScaleBytes, first, lanes));
      const auto marked = hn::Eq(steps, hn::Set(floats, kInt8NotFinite));
      Write(hn::IfThenElse(marked, not_a_number, hn::Mul(steps, hn::Set(floats, scale))), floats,
            plain, done + first, lanes);
    });
  }
  return true;
}

// Rounds with integer arithmetic, because the native instruction flushes subnormals to zero and
// only some processors have it.
inline void EncodeBf16(const std::byte* plain, size_t count, std::byte* wire) {
  const hn::ScalableTag<int32_t> words;
  const hn::Rebind<int16_t, decltype(words)> halves;
  const auto infinity = hn::Set(words, kInfinityBits);
  const auto largest = hn::Set(words, 0x7F7F0000);
  ForEachVector(words, count, [&](size_t first, size_t lanes) HWY_ATTR {
    const auto bits = Read(words, plain, first, lanes);
    const auto magnitude = hn::And(bits, hn::Set(words, kMagnitudeMask));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    auto rounded = hn::Add(hn::Min(magnitude, largest), hn::Add(odd, hn::Set(words, 0x7FFF)));
    rounded = hn::IfThenElse(hn::Eq(magnitude, infinity), infinity, rounded);
    rounded = hn::IfThenElse(hn::Gt(magnitude, infinity), hn::Set(words, 0x7FC00000), rounded);
    const auto with_sign = hn::Or(rounded, hn::Xor(bits, magnitude));
    Write(hn::DemoteTo(halves, hn::ShiftRight<16>(with_sign)), halves, wire, first, lanes);
  });
}

inline void DecodeBf16(const std::byte* wire, size_t count, std::byte* plain) {
  const hn::ScalableTag<float> floats;
  const hn::Rebind<uint16_t, decltype(floats)> halves;
  ForEachVector(floats, count, [&](size_t first, size_t lanes) HWY_ATTR {
    Write(WidenBf16(floats, Read(halves, wire, first, lanes)), floats, plain, first, lanes);
  });
}

// Copies whole cache lines with non-temporal stores, and the unaligned ends with memcpy.
inline void CopyPastCache(const std::byte* from, size_t size, std::byte* to) {
  constexpr size_t kLine = 64;
  const hn::CappedTag<uint8_t, kLine> bytes;
  size_t done = std::min(size, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (const size_t end = size - (size - done) % kLine; done < end; done += hn::Lanes(bytes)) {
    hn::Stream(Read(bytes, from, done, hn::Lanes(bytes)), bytes,
               reinterpret_cast<uint8_t*>(to) + done);
  }
  std::memcpy(to + done, from + done, size - done);
  hwy::FlushStream();
}

inline const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
