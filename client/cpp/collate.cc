// Implements Collate, which is declared in gradwire/queue.h.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/tensor/layout.h"
#include "gradwire/error.h"
#include "gradwire/queue.h"

namespace gradwire {
namespace {

// One field of every item.
using FieldColumn = std::vector<const Tensor*>;

absl::StatusOr<std::vector<FieldColumn>> FieldColumnsOf(std::span<const Item> items) {
  const Item& first = items.front();
  absl::flat_hash_map<std::string_view, size_t> places;
  for (size_t i = 0; i < first.tensors.size(); ++i) places[first.tensors[i].spec.name] = i;
  std::vector<FieldColumn> columns(first.tensors.size());
  for (const Item& item : items) {
    const auto is_known = [&](const Tensor& field) { return places.contains(field.spec.name); };
    if (item.tensors.size() != columns.size() || !std::ranges::all_of(item.tensors, is_known)) {
      return Error(Reason::kTensorMismatch, "items ", first.id, " and ", item.id,
                   " have different fields: drain with `fields`, to get those that all have");
    }
    for (const Tensor& field : item.tensors) {
      const size_t place = places.at(field.spec.name);
      const TensorSpec& expected = first.tensors[place].spec;
      const Shape& shape = field.spec.shape;
      if (field.spec.dtype != expected.dtype || shape.size() != expected.shape.size() ||
          (!shape.empty() &&
           !std::equal(shape.begin() + 1, shape.end(), expected.shape.begin() + 1))) {
        return Error(Reason::kTensorMismatch, "field ", Quoted(expected.name), " is ",
                     FormatType(expected), " in item ", first.id, " and ", FormatType(field.spec),
                     " in item ", item.id, ": only its first dimension may differ");
      }
      columns[place].push_back(&field);
    }
  }
  return columns;
}

absl::Status CheckPadding(const Item& first, const CollateOptions& options) {
  const auto find = [&](const std::string& name) -> absl::StatusOr<DataType> {
    for (const Tensor& field : first.tensors)
      if (field.spec.name == name) return field.spec.dtype;
    return Error(Reason::kInvalidRequest, "the items have no field ", Quoted(name),
                 ": take it out of `pad` and `left`");
  };
  for (const std::string& name : options.left) GW_RETURN_IF_ERROR(find(name).status());
  for (const TensorView& pad : options.pad) {
    GW_ASSIGN_OR_RETURN(const DataType dtype, find(pad.spec.name));
    if (pad.spec.dtype == dtype && pad.bytes.size() == SizeOf(dtype)) continue;
    return Error(Reason::kTensorMismatch, "field ", Quoted(pad.spec.name),
                 " cannot be padded with ", FormatType(pad.spec), ": give one ", NameOf(dtype));
  }
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Zeros(TensorSpec spec) {
  Layout layout;
  GW_RETURN_IF_ERROR(layout.Add(spec));
  const auto memory = std::make_shared<std::vector<std::byte>>(layout.plain_bytes());
  return Tensor{std::move(spec), *memory, {memory, memory->data()}};
}

// Appends the stacked tensor of `column`, and its mask, to `result`.
absl::Status Stack(const FieldColumn& column, const CollateOptions& options, Collated& result) {
  const TensorSpec& spec = column.front()->spec;
  const bool is_scalar = spec.shape.empty();
  Shape shape = spec.shape;
  if (!is_scalar)
    for (const Tensor* field : column) shape[0] = std::max(shape[0], field->spec.shape[0]);
  shape.insert(shape.begin(), column.size());
  GW_ASSIGN_OR_RETURN(const Tensor stacked, Zeros({spec.name, spec.dtype, shape}));
  result.tensors.push_back(stacked);
  for (const TensorView& pad : options.pad) {
    if (pad.spec.name != spec.name) continue;
    for (size_t done = 0; done < stacked.bytes.size(); done += pad.bytes.size())
      std::ranges::copy(pad.bytes, stacked.bytes.data() + done);
  }

  const bool on_left = std::ranges::count(options.left, spec.name) > 0;
  // Returns the `size` bytes of a row of `tensor` that are not padding.
  const auto values_in = [&](const Tensor& tensor, size_t row, size_t size) {
    const size_t row_bytes = tensor.bytes.size() / column.size();
    return tensor.bytes.subspan(row * row_bytes + (on_left ? row_bytes - size : 0), size);
  };
  for (size_t row = 0; row < column.size(); ++row) {
    const std::span<const std::byte> bytes = column[row]->bytes;
    std::ranges::copy(bytes, values_in(stacked, row, bytes.size()).begin());
  }
  if (is_scalar) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const Tensor mask, Zeros({spec.name, DataType::kBool, {shape[0], shape[1]}}));
  result.masks.push_back(mask);
  for (size_t row = 0; row < column.size(); ++row)
    std::ranges::fill(values_in(mask, row, column[row]->spec.shape[0]), std::byte{1});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Collated> Collate(std::span<const Item> items, const CollateOptions& options) {
  Collated result;
  if (items.empty()) return result;
  GW_RETURN_IF_ERROR(CheckPadding(items.front(), options));
  GW_ASSIGN_OR_RETURN(const std::vector<FieldColumn> columns, FieldColumnsOf(items));
  for (const FieldColumn& column : columns) GW_RETURN_IF_ERROR(Stack(column, options, result));
  return result;
}

}  // namespace gradwire
