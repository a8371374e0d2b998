// The header of a safetensors file, which says where each tensor's bytes are.
//
// The format has no ties, buffers or order. Where those matter, they are kept in its metadata.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradwire/model.h"
#include "gradwire/tensor.h"

namespace gradwire::safetensors {

struct Entry {
  TensorSpec spec;
  // From the start of the file. An alias has no bytes.
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct Header {
  std::vector<Entry> entries;
  Metadata metadata;
};

struct Plan {
  // What the file starts with.
  std::string start;
  // In the order of the specs. Every tensor is aligned for its type.
  std::vector<Entry> entries;
  uint64_t file_size = 0;
};

// The specs must be valid, as those of a Layout are.
absl::StatusOr<Plan> PlanFile(std::span<const TensorSpec> specs, Metadata metadata);

// `read_start` gives the first so many bytes of the file. An error's text follows the file's name.
absl::StatusOr<Header> ReadHeader(
    uint64_t file_size, absl::FunctionRef<absl::StatusOr<std::string>(size_t)> read_start);

}  // namespace gradwire::safetensors
