// The rows of a sparse tensor in one server's reply, and what the client makes of them.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "gradwire/tensor.h"

namespace gradwire::internal {

struct ReceivedRows {
  // Makes room for the rows that `rows` describes.
  explicit ReceivedRows(const TensorSpec& rows);

  absl::Status Check() const;
  // Overwrites these rows in the memory of the dense tensor, or of the server's part of it.
  void WriteInto(std::span<std::byte> part) const;

  TensorSpec spec;
  std::vector<int64_t> indices;
  std::vector<std::byte> values;
};

// Returns the indices and the rows of the whole tensor, given its rows from each shard.
std::array<Tensor, 2> MergeRows(std::span<const ReceivedRows* const> shards);

}  // namespace gradwire::internal
