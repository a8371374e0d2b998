#include "common/wire/chunks.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::wire {

static_assert(static_cast<int>(DataType::kFloat4E2M1FnX2) == v1::DATA_TYPE_FLOAT4_E2M1FN_X2);
static_assert(static_cast<int>(Encoding::kInt8) == v1::ENCODING_INT8);
static_assert(static_cast<int>(SparseForm::kTopK) == v1::SPARSE_FORM_TOPK);

namespace {

absl::StatusOr<Sparse> SparseOf(const v1::TensorSpec& message) {
  const v1::Sparse& sparse = message.sparse();
  if (sparse.dtype() == v1::DATA_TYPE_UNSPECIFIED) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(message.name()),
                 " is sparse: set `sparse.dtype` to the type of the dense tensor");
  }
  return Sparse{static_cast<SparseForm>(sparse.form()), static_cast<DataType>(sparse.dtype()),
                Shape(sparse.shape().begin(), sparse.shape().end())};
}

}  // namespace

absl::Status AddSpecs(const v1::TensorChunk& chunk, Layout& layout) {
  for (const v1::TensorSpec& message : chunk.tensors()) {
    if (!v1::DataType_IsValid(message.dtype()) || !v1::Encoding_IsValid(message.encoding()) ||
        !v1::DataType_IsValid(message.sparse().dtype()) ||
        !v1::SparseForm_IsValid(message.sparse().form())) {
      return Error(Reason::kUnknownField, "tensor ", Quoted(message.name()),
                   " has a type or encoding that this release lacks: upgrade Gradwire on the "
                   "receiving side");
    }
    TensorSpec spec{message.name(), static_cast<DataType>(message.dtype()),
                    Shape(message.shape().begin(), message.shape().end()), message.alias_of(),
                    message.is_buffer()};
    if (message.has_part()) {
      const v1::TensorPart& part = message.part();
      spec.part = {Shape(part.shape().begin(), part.shape().end()), part.first_element()};
    }
    if (message.has_sparse()) {
      GW_ASSIGN_OR_RETURN(spec.sparse, SparseOf(message));
    }
    if (message.dtype() == v1::DATA_TYPE_UNSPECIFIED) {
      // An alias need not repeat its owner's type and shape.
      const std::optional<uint32_t> owner = layout.Find(spec.alias_of);
      if (!owner) {
        return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name),
                     " needs a dtype, or an alias_of that names an earlier tensor");
      }
      spec.dtype = layout[*owner].spec.dtype;
      if (spec.shape.empty()) spec.shape = layout[*owner].spec.shape;
    }
    GW_RETURN_IF_ERROR(layout.Add(std::move(spec), FromProto(message.encoding())));
  }
  return absl::OkStatus();
}

bool RepeatsSpecs(const v1::TensorChunk& chunk, const Layout& layout, size_t first) {
  const size_t end = first + chunk.tensors_size();
  if (end > layout.size() || (end < layout.size() && EndsSpecs(chunk))) return false;
  return std::ranges::all_of(chunk.tensors(), [&](const v1::TensorSpec& message) {
    const Layout::Entry& entry = layout[first++];
    const TensorSpec& spec = entry.spec;
    const bool same_part = spec.part
                               ? message.has_part() &&
                                     message.part().first_element() == spec.part->first_element &&
                                     std::ranges::equal(message.part().shape(), spec.part->shape)
                               : !message.has_part();
    // The size of a sparse tensor changes from call to call, so it is never a repeat.
    return same_part && !spec.sparse && !message.has_sparse() && message.name() == spec.name &&
           message.dtype() == static_cast<v1::DataType>(spec.dtype) &&
           std::ranges::equal(message.shape(), spec.shape) &&
           v1::Encoding_IsValid(message.encoding()) &&
           FromProto(message.encoding()) == entry.encoding && message.alias_of() == spec.alias_of &&
           message.is_buffer() == spec.is_buffer;
  });
}

bool SpecPacker::Add(const TensorSpec& spec, Encoding encoding) {
  // An upper bound: a dimension is a varint of at most 10 bytes, and the rest is tags and lengths.
  bytes_ += spec.name.size() + spec.alias_of.size() + 10 * DimensionsOf(spec) + 20;
  if (bytes_ > kListBytesPerMessage) return false;
  v1::TensorSpec& message = *chunk_.add_tensors();
  message.set_name(spec.name);
  message.set_dtype(static_cast<v1::DataType>(spec.dtype));
  message.mutable_shape()->Add(spec.shape.begin(), spec.shape.end());
  message.set_encoding(static_cast<v1::Encoding>(encoding));
  // Setting even an empty string would allocate one.
  if (!spec.alias_of.empty()) message.set_alias_of(spec.alias_of);
  message.set_is_buffer(spec.is_buffer);
  if (spec.part) {
    message.mutable_part()->mutable_shape()->Add(spec.part->shape.begin(), spec.part->shape.end());
    message.mutable_part()->set_first_element(spec.part->first_element);
  }
  if (spec.sparse) {
    v1::Sparse& sparse = *message.mutable_sparse();
    sparse.set_form(static_cast<v1::SparseForm>(spec.sparse->form));
    sparse.set_dtype(static_cast<v1::DataType>(spec.sparse->dtype));
    sparse.mutable_shape()->Add(spec.sparse->shape.begin(), spec.sparse->shape.end());
  }
  return true;
}

}  // namespace gradwire::wire
