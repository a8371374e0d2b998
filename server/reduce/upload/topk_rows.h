// Turns the top-k tensors of a contribution into rows of one element, which is how rounds sum them.
#pragma once

#include "absl/status/status.h"
#include "server/reduce/upload/contribution.h"

namespace gradwire::server {

// Returns the most entries that a contribution may have in this top-k tensor.
uint64_t MostEntries(const TensorSpec& spec);

// Returns the memory that UnpackTopK needs for a bundle with this layout.
uint64_t BytesToUnpack(const Layout& sent);

// Replaces each staged top-k tensor of `contribution` by indices and rows, and notes its peak or
// fault. Fails if a tensor is malformed.
absl::Status UnpackTopK(Contribution& contribution);

}  // namespace gradwire::server
