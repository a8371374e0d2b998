#include "common/tensor/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/topk_specs.h"
#include "gradwire/error.h"
#include "gradwire/rows.h"

namespace gradwire {
namespace {

// The estimated memory for one tensor: its entry, its slot in the index, and a buffer's handle and
// allocator overhead.
constexpr uint64_t kBytesPerEntry = 512;

absl::StatusOr<uint64_t> CountElements(const TensorSpec& spec) {
  if (spec.shape.size() > kMaxDimensions) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), " has ", spec.shape.size(),
                 " dimensions: reshape it to at most ", kMaxDimensions);
  }
  // Skip dimensions of 0, so that the limit also applies to an empty tensor's other dimensions.
  uint64_t product = 1;
  for (const uint64_t dimension : spec.shape) {
    if (dimension == 0) continue;
    if (dimension > kMaxBundleBytes / SizeOf(spec.dtype) / product) {
      return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), ", ", FormatType(spec),
                   ", is larger than ", FormatBytes(kMaxBundleBytes), ": check its shape");
    }
    product *= dimension;
  }
  return std::ranges::count(spec.shape, 0U) > 0 ? 0 : product;
}

absl::Status CheckPart(const TensorSpec& spec) {
  if (!spec.part) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const uint64_t whole,
                      CountElements({spec.name, spec.dtype, spec.part->shape}));
  const uint64_t first = spec.part->first_element;
  if (spec.shape.size() == 1 && first <= whole && spec.shape[0] <= whole - first)
    return absl::OkStatus();
  return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), " is ", FormatType(spec),
               ": a shard's part must have one dimension, and lie within its tensor");
}

// `before` is the tensor that comes before `spec` in its bundle, or null.
absl::Status CheckSparse(const TensorSpec& spec, SparseForm form, const Layout::Entry* before) {
  const TensorSpec dense = DenseSpec(spec);
  GW_RETURN_IF_ERROR(CountElements(dense).status());
  GW_RETURN_IF_ERROR(CheckPart(dense));
  const auto invalid = [&](const auto&... mend) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), " is sparse, and ",
                 FormatType(spec), " does not fit ", FormatType(dense), ": ", mend...);
  };
  if (form == SparseForm::kDelta) {
    if (spec.dtype == DataType::kUInt8 && spec.shape.size() == 1) return absl::OkStatus();
    return invalid("send a delta as uint8, in one dimension");
  }
  if (form == SparseForm::kTopK) {
    if (!IsFloat(dense.dtype) || spec.is_buffer || !spec.alias_of.empty())
      return invalid("only a float tensor that is neither a buffer nor an alias can be top-k");
    if (spec.dtype == DataType::kUInt8 && spec.shape.size() == 1 &&
        spec.shape[0] > DenseElements(spec) / kBlockElements) {
      return absl::OkStatus();
    }
    return invalid("send a top-k tensor as uint8, in one dimension, with a byte for each block");
  }
  GW_ASSIGN_OR_RETURN(
      const uint64_t elements,
      CountElements({spec.name, dense.dtype, spec.part ? spec.part->shape : dense.shape}));
  if (spec.dtype != dense.dtype || spec.shape.size() != 2 || spec.shape[1] == 0 ||
      elements % spec.shape[1] != 0 || spec.shape[0] > elements / spec.shape[1]) {
    return invalid("send rows of its type, whose length divides its number of elements");
  }
  if (spec.is_buffer) return invalid("a buffer cannot be sent as rows");
  if (!spec.alias_of.empty()) return absl::OkStatus();
  const TensorSpec indices = RowSpecs(dense, spec.shape[0], spec.shape[1])[0];
  if (before != nullptr && before->spec == indices) return absl::OkStatus();
  return invalid("send ", Quoted(indices.name), " directly before it, with an int64 for each row");
}

// Returns an upper bound on the edit distance. Unlike the exact distance it takes linear time,
// which matters because a model may have many names.
size_t Distance(std::string_view a, std::string_view b) {
  const size_t prefix = std::ranges::mismatch(a, b).in1 - a.begin();
  const size_t suffix =
      std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin();
  return std::max(a.size(), b.size()) - std::min({prefix + suffix, a.size(), b.size()});
}

}  // namespace

TensorSpec DenseSpec(TensorSpec spec) {
  if (!spec.sparse) return spec;
  spec.dtype = spec.sparse->dtype;
  spec.shape = std::move(spec.sparse->shape);
  spec.sparse.reset();
  return spec;
}

uint64_t DenseElements(const TensorSpec& spec) {
  const Shape& shape = spec.sparse ? spec.sparse->shape : spec.shape;
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
}

absl::Status Layout::Add(TensorSpec spec, Encoding encoding) {
  if (spec.name.empty() || spec.name.size() > kMaxTensorNameBytes) {
    return Error(Reason::kInvalidTensor, "the name of tensor ", size(), ", ", Quoted(spec.name),
                 ", must have 1 to ", kMaxTensorNameBytes, " bytes");
  }
  if (index_.contains(spec.name)) {
    return Error(Reason::kInvalidTensor, "the name ", Quoted(spec.name),
                 " is used twice: send each tensor once");
  }
  if (EncodingFor(spec, encoding) != encoding) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name),
                 " cannot use this encoding: only floats that are not buffers can be encoded, and "
                 "16-bit ones only as INT8");
  }
  if (spec.dtype == DataType::kFloat4E2M1FnX2 && spec.shape.empty()) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name),
                 " packs two values into a scalar, which a safetensors file cannot hold: give it a "
                 "dimension");
  }
  GW_ASSIGN_OR_RETURN(const uint64_t elements, CountElements(spec));
  GW_RETURN_IF_ERROR(spec.sparse ? CheckSparse(spec, spec.sparse->form,
                                               entries_.empty() ? nullptr : &entries_.back())
                                 : CheckPart(spec));
  const auto index = static_cast<uint32_t>(size());
  Entry entry{std::move(spec), encoding, elements, index};
  if (entry.is_alias()) {
    const std::optional<uint32_t> target = Find(entry.spec.alias_of);
    if (!target) {
      return Error(Reason::kInvalidTensor, "tensor ", Quoted(entry.spec.name), " is an alias of ",
                   Quoted(entry.spec.alias_of), ", which must come before it");
    }
    const Entry& owner = entries_[entries_[*target].owner];
    if (owner.spec.dtype != entry.spec.dtype || owner.spec.shape != entry.spec.shape) {
      return Error(Reason::kInvalidTensor, "tensor ", Quoted(entry.spec.name), " is ",
                   FormatType(entry.spec), " but an alias of ", Quoted(owner.spec.name),
                   ", which is ", FormatType(owner.spec), ": give both the same type and shape");
    }
    if (IsTopK(owner.spec)) {
      return Error(Reason::kInvalidTensor, "tensor ", Quoted(entry.spec.name),
                   " is an alias of a top-k tensor: send only one of the two");
    }
    entry.spec.alias_of = owner.spec.name;
    entry.spec.is_buffer = owner.spec.is_buffer;
    entry.spec.part = owner.spec.part;
    entry.spec.sparse = owner.spec.sparse;
    entry.encoding = owner.encoding;
    entry.owner = owner.owner;
  }
  if (plain_bytes_ + entry.plain_bytes() > kMaxBundleBytes) {
    return Error(Reason::kInvalidTensor, "with ", Quoted(entry.spec.name), " the tensors exceed ",
                 FormatBytes(kMaxBundleBytes), ": check their shapes");
  }
  has_sparse_ |= entry.is_sparse();
  wire_bytes_ += entry.wire_bytes();
  plain_bytes_ += entry.plain_bytes();
  footprint_ += kBytesPerEntry + 2 * entry.spec.name.size() + entry.spec.alias_of.size() +
                DimensionsOf(entry.spec) * sizeof(uint64_t);
  index_.emplace(entry.spec.name, index);
  entries_.push_back(std::move(entry));
  return absl::OkStatus();
}

bool Layout::HoldsIndices(size_t index) const {
  return has_sparse_ && index + 1 < size() && IsRows(entries_[index + 1].spec) &&
         !entries_[index + 1].is_alias();
}

std::optional<uint32_t> Layout::Find(std::string_view name) const {
  const auto found = index_.find(name);
  if (found == index_.end()) return std::nullopt;
  return found->second;
}

std::string Layout::SuggestName(std::string_view name) const {
  const auto nearest = std::ranges::min_element(
      entries_, {}, [&](const Entry& entry) { return Distance(entry.spec.name, name); });
  if (nearest == entries_.end()) return "";
  return absl::StrCat("; the nearest name is ", Quoted(nearest->spec.name));
}

}  // namespace gradwire
