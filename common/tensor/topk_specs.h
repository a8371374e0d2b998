// How top-k tensors appear in a bundle: each is one uint8 tensor under the name of its dense
// tensor.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "common/tensor/layout.h"
#include "gradwire/tensor.h"

namespace gradwire {

inline bool IsTopK(const TensorSpec& spec) {
  return spec.sparse && spec.sparse->form == SparseForm::kTopK;
}

// Returns the spec under which `bytes` of top-k data for the tensor `dense` are sent.
TensorSpec TopKSpec(TensorSpec dense, uint64_t bytes);

// Returns the error for a tensor that TopKReader has refused with `fault`.
absl::Status BadTopK(const TensorSpec& spec, const absl::Status& fault);

// Returns the error for a call that asks for Encoding::kTopK, but is no contribution to a round.
absl::Status TopKNeedsRound();
// Returns the error for a round that asks for both Encoding::kTopK and overlap.
absl::Status TopKHasNoOverlap();

}  // namespace gradwire
