#include "common/tensor/topk_specs.h"

#include <utility>

#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire {

TensorSpec TopKSpec(TensorSpec dense, uint64_t bytes) {
  dense.sparse = {SparseForm::kTopK, std::exchange(dense.dtype, DataType::kUInt8),
                  std::exchange(dense.shape, {bytes})};
  return dense;
}

absl::Status BadTopK(const TensorSpec& spec, const absl::Status& fault) {
  return Error(Reason::kInvalidTensor, "the top-k tensor ", Quoted(spec.name), " ", fault.message(),
               ": lay it out as docs/protocol.md says, or send the whole tensor");
}

absl::Status TopKNeedsRound() {
  return Error(Reason::kInvalidRequest,
               "topk leaves most elements for later rounds, so only a step or an all-reduce can "
               "use it, and not in a team: choose another compression");
}

absl::Status TopKHasNoOverlap() {
  return Error(Reason::kInvalidRequest,
               "topk chooses from whole tensors and replies after the whole round, so overlap has "
               "nothing to hide: leave one out");
}

}  // namespace gradwire
