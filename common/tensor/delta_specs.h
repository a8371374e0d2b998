// How deltas appear in a bundle: each is one uint8 tensor under the name of its dense tensor.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "common/tensor/layout.h"

namespace gradwire {

// Returns the spec under which a delta of `bytes` for the tensor `dense` is sent.
TensorSpec DeltaSpec(TensorSpec dense, uint64_t bytes);

// Returns the layout of the dense tensors that `sent` stands for, with no encodings.
absl::StatusOr<Layout> DenseLayout(const Layout& sent);

// Returns the error for a delta that DeltaReader has refused with `fault`.
absl::Status BadDelta(const TensorSpec& spec, const absl::Status& fault);

}  // namespace gradwire
