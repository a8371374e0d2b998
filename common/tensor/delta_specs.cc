#include "common/tensor/delta_specs.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire {

TensorSpec DeltaSpec(TensorSpec dense, uint64_t bytes) {
  dense.sparse = {SparseForm::kDelta, std::exchange(dense.dtype, DataType::kUInt8),
                  std::exchange(dense.shape, {bytes})};
  return dense;
}

absl::StatusOr<Layout> DenseLayout(const Layout& sent) {
  Layout dense;
  for (const Layout::Entry& entry : sent) GW_RETURN_IF_ERROR(dense.Add(DenseSpec(entry.spec)));
  return dense;
}

absl::Status BadDelta(const TensorSpec& spec, const absl::Status& fault) {
  return Error(Reason::kInvalidTensor, "the delta of ", Quoted(spec.name), " ", fault.message(),
               ": lay it out as docs/protocol.md says, or send the whole tensor");
}

}  // namespace gradwire
