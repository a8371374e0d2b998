// The tensor types of the C++ API. A tensor is a name, an element type, a shape and row-major
// bytes, so these types depend on no tensor library.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace gradwire {

// A tensor's element type. The numeric values match DataType in tensor.proto.
enum class DataType : uint8_t {
  kFloat32 = 1,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kComplex64,
  kComplex128,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0Fnu,
  // As in PyTorch, an element is a byte that holds two values.
  kFloat4E2M1FnX2,
};

// How float tensors are compressed on the wire. kFp16 and kBf16 apply to float32 and float64, and
// kInt8 also applies to the 16-bit floats. Buffers (TensorSpec::is_buffer) and all other types are
// always sent exactly. kTopK sends only the largest elements of a contribution to a round.
enum class Encoding : uint8_t { kNone, kFp16, kBf16, kInt8, kTopK };

namespace internal {
struct DataTypeTraits {
  std::string_view name;
  size_t size;
};
inline constexpr std::array<DataTypeTraits, 21> kDataTypes = {{
    {"float32", 4},
    {"float64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
    {"float8_e4m3fn", 1},
    {"float8_e5m2", 1},
    {"complex64", 8},
    {"complex128", 16},
    {"float8_e4m3fnuz", 1},
    {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1},
    {"float4_e2m1fn_x2", 1},
}};
}  // namespace internal

// Returns the size of one element in bytes.
constexpr size_t SizeOf(DataType dtype) {
  return internal::kDataTypes.at(static_cast<size_t>(dtype) - 1).size;
}
// Returns the name that PyTorch uses for the type, such as "float32".
constexpr std::string_view NameOf(DataType dtype) {
  return internal::kDataTypes.at(static_cast<size_t>(dtype) - 1).name;
}
// True for the floats of 16, 32 and 64 bits. False for the 8-bit and 4-bit floats.
constexpr bool IsFloat(DataType dtype) { return dtype <= DataType::kBFloat16; }
constexpr bool IsComplex(DataType dtype) {
  return dtype == DataType::kComplex64 || dtype == DataType::kComplex128;
}
// True for the types that the server can average, and that an optimizer can update.
constexpr bool IsFloatOrComplex(DataType dtype) { return IsFloat(dtype) || IsComplex(dtype); }
// True for the types that a round can combine: floats, complex numbers, integers and booleans.
constexpr bool IsReducible(DataType dtype) { return dtype <= DataType::kBool || IsComplex(dtype); }
// Returns the type of a complex type's real and imaginary parts. Returns any other type unchanged.
constexpr DataType RealType(DataType dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == DataType::kComplex64 ? DataType::kFloat32 : DataType::kFloat64;
}

// Returns the DataType of the C++ element type T.
template <typename T>
constexpr DataType DataTypeOf() {
  using enum DataType;
  using Element = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<Element, float>) {
    return kFloat32;
  } else if constexpr (std::is_same_v<Element, double>) {
    return kFloat64;
  } else if constexpr (std::is_same_v<Element, bool>) {
    return kBool;
  } else if constexpr (std::is_same_v<Element, std::complex<float>>) {
    return kComplex64;
  } else if constexpr (std::is_same_v<Element, std::complex<double>>) {
    return kComplex128;
  } else if constexpr (std::is_signed_v<Element> && std::is_integral_v<Element>) {
    return sizeof(T) == 1 ? kInt8 : sizeof(T) == 2 ? kInt16 : sizeof(T) == 4 ? kInt32 : kInt64;
  } else {
    static_assert(std::is_unsigned_v<Element>, "for this type, fill in a TensorView yourself");
    return sizeof(T) == 1 ? kUInt8 : sizeof(T) == 2 ? kUInt16 : sizeof(T) == 4 ? kUInt32 : kUInt64;
  }
}

// A tensor's dimensions. A scalar has an empty shape, and a dimension may be 0.
using Shape = std::vector<uint64_t>;

// Locates one shard's part within the whole tensor. A shard is one of several servers that share a
// model, and it holds a contiguous run of each tensor's elements.
struct TensorPart {
  // The shape of the whole tensor.
  Shape shape;
  // The row-major index of the part's first element in the whole tensor.
  uint64_t first_element = 0;

  bool operator==(const TensorPart&) const = default;
};

// How a sparse tensor's elements are written. The values match SparseForm in tensor.proto.
enum class SparseForm : uint8_t { kRows, kDelta, kTopK };

// Describes the dense tensor of which a sparse one holds some elements.
struct Sparse {
  SparseForm form = SparseForm::kRows;
  DataType dtype = DataType::kFloat32;
  Shape shape;

  bool operator==(const Sparse&) const = default;
};

// Everything about a tensor except its bytes.
struct TensorSpec {
  std::string name;
  DataType dtype = DataType::kFloat32;
  Shape shape;
  // For tied weights, the name of an earlier tensor whose bytes this tensor shares. A tensor with
  // this field set is called an alias.
  std::string alias_of;
  // True for a buffer in PyTorch's sense: state that no optimizer updates, such as batch-norm
  // statistics.
  bool is_buffer = false;
  // Set only on the part of a tensor that one shard holds. A client that is connected to all the
  // shards accepts and returns whole tensors.
  std::optional<TensorPart> part = std::nullopt;
  // Set on a sparse tensor, whose `dtype` and `shape` then describe the bytes that are sent.
  std::optional<Sparse> sparse = std::nullopt;

  bool operator==(const TensorSpec&) const = default;
};

// A tensor to send. The view does not own `bytes`. An alias may leave `bytes` empty.
struct TensorView {
  TensorSpec spec;
  std::span<const std::byte> bytes;
};

// A tensor to receive into. The view does not own `bytes`. An alias may leave `bytes` empty.
struct MutableTensorView {
  TensorSpec spec;
  std::span<std::byte> bytes;

  operator TensorView() const { return {spec, bytes}; }  // NOLINT(google-explicit-constructor)
};

// A received tensor, whose memory `owner` keeps alive. Copies of a Tensor share that memory, and so
// do tied tensors.
struct Tensor {
  TensorSpec spec;
  std::span<std::byte> bytes;
  std::shared_ptr<std::byte> owner;

  // Returns the elements, or an empty span if T is not the tensor's element type.
  template <typename T>
  std::span<T> values() const {
    if (DataTypeOf<T>() != spec.dtype) return {};
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  operator TensorView() const { return {spec, bytes}; }  // NOLINT(google-explicit-constructor)
};

// Returns a view of a contiguous range, such as a std::vector, std::array or std::span. The
// elements must outlive the view.
template <std::ranges::contiguous_range Values>
  requires std::ranges::borrowed_range<Values>
TensorView View(std::string name, Shape shape, Values&& values) {
  return {{std::move(name), DataTypeOf<std::ranges::range_value_t<Values>>(), std::move(shape)},
          std::as_bytes(std::span(values))};
}

// Like View, but for a tensor to receive into.
template <std::ranges::contiguous_range Values>
  requires std::ranges::borrowed_range<Values>
MutableTensorView MutableView(std::string name, Shape shape, Values&& values) {
  return {{std::move(name), DataTypeOf<std::ranges::range_value_t<Values>>(), std::move(shape)},
          std::as_writable_bytes(std::span(values))};
}

}  // namespace gradwire
