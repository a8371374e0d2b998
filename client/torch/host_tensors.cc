#include "client/torch/host_tensors.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace gradwire {
namespace {

// The torch type for each DataType, in the enum's order.
constexpr std::array kScalarTypes = {at::kFloat,
                                     at::kDouble,
                                     at::kHalf,
                                     at::kBFloat16,
                                     at::kChar,
                                     at::kShort,
                                     at::kInt,
                                     at::kLong,
                                     at::kByte,
                                     at::kUInt16,
                                     at::kUInt32,
                                     at::kUInt64,
                                     at::kBool,
                                     at::kFloat8_e4m3fn,
                                     at::kFloat8_e5m2,
                                     at::kComplexFloat,
                                     at::kComplexDouble,
                                     at::kFloat8_e4m3fnuz,
                                     at::kFloat8_e5m2fnuz,
                                     at::kFloat8_e8m0fnu,
                                     at::kFloat4_e2m1fn_x2};
static_assert(kScalarTypes.size() == internal::kDataTypes.size());

absl::StatusOr<TensorSpec> SpecOf(const NamedTensor& named) {
  const at::Tensor& tensor = named.tensor;
  if (!tensor.defined() || tensor.is_meta()) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(named.name),
                 " has no values: give it some, or leave it out");
  }
  if (tensor.layout() != at::kStrided) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(named.name),
                 " is sparse, which only a gradient may be: call to_dense()");
  }
  const auto* type = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (type == kScalarTypes.end()) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(named.name), " is ",
                 c10::toString(tensor.scalar_type()),
                 ", which Gradwire does not carry: convert it");
  }
  return TensorSpec{.name = named.name,
                    .dtype = static_cast<DataType>(type - kScalarTypes.begin() + 1),
                    .shape = Shape(tensor.sizes().begin(), tensor.sizes().end()),
                    .is_buffer = named.is_buffer};
}

}  // namespace

at::Tensor ToTorch(const Tensor& tensor) {
  return at::from_blob(
      tensor.bytes.data(), std::vector<int64_t>(tensor.spec.shape.begin(), tensor.spec.shape.end()),
      [owner = tensor.owner](void*) {}, internal::ScalarTypeOf(tensor.spec.dtype));
}

at::Tensor ToTorch(const Tensor& indices, const Tensor& rows) {
  const Shape shape = rows.spec.sparse.value_or(Sparse{.shape = rows.spec.shape}).shape;
  const std::vector<int64_t> sizes(shape.begin(), shape.end());
  const auto width = static_cast<int64_t>(rows.spec.shape[1]);
  return at::sparse_coo_tensor(ToTorch(indices).unsqueeze(0), ToTorch(rows),
                               {c10::multiply_integers(sizes) / width, width},
                               at::TensorOptions(internal::ScalarTypeOf(rows.spec.dtype)),
                               /*is_coalesced=*/true);
}

namespace internal {

at::ScalarType ScalarTypeOf(DataType dtype) {
  return kScalarTypes.at(static_cast<size_t>(dtype) - 1);
}

absl::StatusOr<HostTensors> HostTensors::Of(const NamedTensors& tensors, bool find_ties) {
  HostTensors host;
  std::map<std::tuple<const void*, DataType, Shape, std::vector<int64_t>, bool, bool>, size_t>
      firsts;
  for (const NamedTensor& named : tensors) {
    if (!find_ties && named.tensor.defined() && named.tensor.is_sparse()) {
      GW_RETURN_IF_ERROR(host.AddRows(named));
      continue;
    }
    GW_ASSIGN_OR_RETURN(TensorSpec spec, SpecOf(named));
    const at::Tensor original = named.tensor.detach();
    const auto [first, is_first] =
        firsts.try_emplace({original.data_ptr(), spec.dtype, spec.shape, original.strides().vec(),
                            original.is_conj(), original.is_neg()},
                           host.views_.size());
    if (find_ties && !is_first && original.numel() > 0) {
      spec.alias_of = host.views_[first->second].spec.name;
      host.pairs_.push_back({named.tensor, original, original});
      host.views_.push_back({std::move(spec), {}});
      continue;
    }
    host.Add(std::move(spec), named.tensor);
  }
  return host;
}

void HostTensors::Add(TensorSpec spec, const at::Tensor& tensor) {
  const at::Tensor original = tensor.detach();
  const at::Tensor values = original.resolve_conj().resolve_neg().contiguous().to(at::kCPU);
  pairs_.push_back({tensor, original, values});
  views_.push_back(
      {std::move(spec), {static_cast<std::byte*>(values.data_ptr()), values.nbytes()}});
}

absl::Status HostTensors::AddRows(const NamedTensor& named) {
  const at::Tensor sparse = named.tensor.detach().coalesce();
  GW_ASSIGN_OR_RETURN(TensorSpec dense, SpecOf({named.name, sparse.values()}));
  dense.shape.assign(sparse.sizes().begin(), sparse.sizes().end());
  at::Tensor rows = sparse.indices().new_zeros({sparse._nnz()});
  int64_t width = 1;
  for (int64_t dimension = 0; dimension < sparse.dim(); ++dimension) {
    if (dimension < sparse.sparse_dim()) {
      rows = rows.mul(sparse.size(dimension)).add(sparse.indices()[dimension]);
    } else {
      width *= sparse.size(dimension);
    }
  }
  auto [indices, values] = RowSpecs(std::move(dense), sparse._nnz(), width);
  Add(std::move(indices), rows);
  Add(std::move(values), sparse.values());
  return absl::OkStatus();
}

absl::StatusOr<bool> HostTensors::Read() const {
  for (size_t i = 0; i < pairs_.size(); ++i) {
    const auto& [tensor, original, host] = pairs_[i];
    if (tensor.options().type_equal(original.options()) && tensor.device() == original.device() &&
        tensor.sizes() == original.sizes())
      continue;
    return Error(Reason::kTensorMismatch, "tensor ", Quoted(views_[i].spec.name),
                 " has changed its type, shape or device since the optimizer was created: call "
                 "Module::to before TorchOptimizer::Create");
  }
  bool moved = false;
  for (const auto& [tensor, original, host] : pairs_) {
    if (tensor.data_ptr() != original.data_ptr()) {
      original.copy_(tensor.detach());
      tensor.set_data(original);
      moved = true;
    }
    if (!host.is_same(original)) host.copy_(original);
  }
  return moved;
}

void HostTensors::WriteBack() const {
  for (const Pair& pair : pairs_) {
    if (!pair.host.is_same(pair.original)) pair.original.copy_(pair.host);
  }
}

}  // namespace internal
}  // namespace gradwire
