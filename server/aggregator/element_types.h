// Maps a DataType to its C++ type, for the arithmetic that runs on the host without ATen.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <stdexcept>

#include "gradwire/tensor.h"

namespace gradwire::server {

// Calls `visit` with a value of the C++ type for a real `dtype`.
template <typename Visit>
void WithElementType(DataType dtype, const Visit& visit) {
  switch (dtype) {
    case DataType::kFloat16:
      return visit(c10::Half());
    case DataType::kBFloat16:
      return visit(c10::BFloat16());
    case DataType::kFloat32:
      return visit(float{});
    case DataType::kFloat64:
      return visit(double{});
    case DataType::kInt8:
      return visit(int8_t{});
    case DataType::kInt16:
      return visit(int16_t{});
    case DataType::kInt32:
      return visit(int32_t{});
    case DataType::kInt64:
      return visit(int64_t{});
    case DataType::kBool:
    case DataType::kUInt8:
      return visit(uint8_t{});
    case DataType::kUInt16:
      return visit(uint16_t{});
    case DataType::kUInt32:
      return visit(uint32_t{});
    case DataType::kUInt64:
      return visit(uint64_t{});
    default:
      throw std::logic_error("this type has no arithmetic on the host");
  }
}

}  // namespace gradwire::server
