#include "common/codec/codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/codec/targets.h"

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/codec/codec.cc"
#include "hwy/foreach_target.h"
// These headers must come after foreach_target.h.
#include "common/codec/kernels-inl.h"
#include "hwy/highway.h"

#if HWY_ONCE
namespace gradwire {
namespace {

HWY_EXPORT(EncodeFp16);
HWY_EXPORT(DecodeFp16);
HWY_EXPORT(EncodeBf16);
HWY_EXPORT(DecodeBf16);
HWY_EXPORT(WidenHalves);
HWY_EXPORT(NarrowToHalves);
HWY_EXPORT(EncodeInt8);
HWY_EXPORT(DecodeInt8);
HWY_EXPORT(PeakInt8);
HWY_EXPORT(PeakBits16);
HWY_EXPORT(PeakBits32);
HWY_EXPORT(PeakBits64);
HWY_EXPORT(CopyPastCache);
HWY_EXPORT(TargetName);

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLargestFloat = std::numeric_limits<float>::max();

template <typename T>
T Load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

double HalfValue(uint16_t bits) {
  return hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(bits));
}

double OrInfinity(double value) { return std::isnan(value) ? kInfinity : value; }

void EncodeFloats(Encoding encoding, const std::byte* plain, size_t count, std::byte* wire,
                  float* residual) {
  if (encoding == Encoding::kFp16) {
    HWY_DYNAMIC_DISPATCH(EncodeFp16)(plain, count, wire);
  } else if (encoding == Encoding::kInt8) {
    HWY_DYNAMIC_DISPATCH(EncodeInt8)(plain, count, wire, residual);
  } else {
    HWY_DYNAMIC_DISPATCH(EncodeBf16)(plain, count, wire);
  }
}

bool DecodeFloats(Encoding encoding, const std::byte* wire, size_t count, std::byte* plain) {
  if (encoding == Encoding::kFp16) return HWY_DYNAMIC_DISPATCH(DecodeFp16)(wire, count, plain);
  if (encoding == Encoding::kInt8) return HWY_DYNAMIC_DISPATCH(DecodeInt8)(wire, count, plain);
  HWY_DYNAMIC_DISPATCH(DecodeBf16)(wire, count, plain);
  return true;
}

// Returns a block's largest magnitude, not yet multiplied by the block's scale.
double PeakOfBlock(Encoding encoding, const std::byte* wire, size_t length) {
  if (encoding == Encoding::kFp16)
    return HalfValue(HWY_DYNAMIC_DISPATCH(PeakBits16)(wire + kScaleBytes, length));
  const int peak = HWY_DYNAMIC_DISPATCH(PeakInt8)(wire + kScaleBytes, length);
  const bool decodes = std::isfinite(Load<float>(wire) * kLargestInt8);
  return decodes && peak != -kInt8NotFinite ? peak : kInfinity;
}

double PeakOfBlocks(Format format, const std::byte* wire, size_t count) {
  double peak = 0;
  for (size_t done = 0; done < count; done += kBlockElements, wire += format.unit_bytes()) {
    const size_t length = std::min<size_t>(kBlockElements, count - done);
    peak = std::max(
        peak, OrInfinity(PeakOfBlock(format.encoding, wire, length) * std::abs(Load<float>(wire))));
  }
  return peak > kLargestFloat ? kInfinity : peak;
}

}  // namespace

bool ToFloats(DataType dtype, const std::byte* plain, size_t count, float* floats) {
  auto* bytes = reinterpret_cast<std::byte*>(floats);
  if (dtype == DataType::kFloat32) std::memcpy(bytes, plain, count * sizeof(float));
  if (dtype == DataType::kFloat16) HWY_DYNAMIC_DISPATCH(WidenHalves)(plain, count, bytes);
  if (dtype == DataType::kBFloat16) HWY_DYNAMIC_DISPATCH(DecodeBf16)(plain, count, bytes);
  for (size_t i = 0; dtype == DataType::kFloat64 && i < count; ++i) {
    const auto value = Load<double>(plain + i * sizeof(double));
    if (std::isfinite(value) && std::abs(value) > kLargestFloat) return false;
    floats[i] = static_cast<float>(value);
  }
  return true;
}

bool FromFloats(DataType dtype, const float* floats, size_t count, std::byte* plain) {
  const auto* bytes = reinterpret_cast<const std::byte*>(floats);
  if (dtype == DataType::kFloat32) std::memcpy(plain, bytes, count * sizeof(float));
  if (dtype == DataType::kFloat16) return HWY_DYNAMIC_DISPATCH(NarrowToHalves)(bytes, count, plain);
  if (dtype == DataType::kBFloat16) HWY_DYNAMIC_DISPATCH(EncodeBf16)(bytes, count, plain);
  for (size_t i = 0; dtype == DataType::kFloat64 && i < count; ++i) {
    const double value = floats[i];
    std::memcpy(plain + i * sizeof value, &value, sizeof value);
  }
  return true;
}

bool Encode(Format format, const std::byte* plain, size_t count, std::byte* wire, float* residual) {
  if (format.encoding == Encoding::kNone) {
    std::memcpy(wire, plain, format.Bytes(count));
    return true;
  }
  if (format.dtype == DataType::kFloat32) {
    EncodeFloats(format.encoding, plain, count, wire, residual);
    return true;
  }
  std::array<float, kBlockElements> block;
  for (size_t done = 0; done < count; done += block.size()) {
    const size_t length = std::min(block.size(), count - done);
    if (!ToFloats(format.dtype, plain + done * SizeOf(format.dtype), length, block.data()))
      return false;
    EncodeFloats(format.encoding, reinterpret_cast<const std::byte*>(block.data()), length,
                 wire + format.Bytes(done), residual != nullptr ? residual + done : nullptr);
  }
  return true;
}

bool Decode(Format format, const std::byte* wire, size_t count, std::byte* plain) {
  if (format.encoding == Encoding::kNone) {
    std::memcpy(plain, wire, format.Bytes(count));
    return true;
  }
  if (format.dtype == DataType::kFloat32) return DecodeFloats(format.encoding, wire, count, plain);
  std::array<float, kBlockElements> block;
  for (size_t done = 0; done < count; done += block.size()) {
    const size_t length = std::min(block.size(), count - done);
    if (!DecodeFloats(format.encoding, wire + format.Bytes(done), length,
                      reinterpret_cast<std::byte*>(block.data())) ||
        !FromFloats(format.dtype, block.data(), length, plain + done * SizeOf(format.dtype))) {
      return false;
    }
  }
  return true;
}

double PeakMagnitude(Format format, const std::byte* wire, size_t count) {
  if (format.has_blocks()) return PeakOfBlocks(format, wire, count);
  if (IsComplex(format.dtype)) count *= 2;
  switch (format.encoding == Encoding::kBf16 ? DataType::kBFloat16 : RealType(format.dtype)) {
    case DataType::kFloat32:
      return OrInfinity(std::bit_cast<float>(HWY_DYNAMIC_DISPATCH(PeakBits32)(wire, count)));
    case DataType::kFloat64:
      return OrInfinity(std::bit_cast<double>(HWY_DYNAMIC_DISPATCH(PeakBits64)(wire, count)));
    case DataType::kFloat16:
      return OrInfinity(HalfValue(HWY_DYNAMIC_DISPATCH(PeakBits16)(wire, count)));
    case DataType::kBFloat16:
      return OrInfinity(
          std::bit_cast<float>(uint32_t{HWY_DYNAMIC_DISPATCH(PeakBits16)(wire, count)} << 16));
    default:
      return 0;
  }
}

void Copy(const std::byte* from, size_t size, std::byte* to, Store store) {
  if (store == Store::kPastCache) {
    HWY_DYNAMIC_DISPATCH(CopyPastCache)(from, size, to);
  } else {
    std::memcpy(to, from, size);
  }
}

std::string_view SimdTarget() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

}  // namespace gradwire
#endif
