#include "client/cpp/outgoing.h"

#include "client/cpp/transport/bundle_sender.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/topk.h"
#include "common/tensor/row_grid.h"
#include "common/tensor/topk_specs.h"
#include "gradwire/error.h"

namespace gradwire::internal {
namespace {

// The half-open range [first, stop) of a tensor's elements.
struct Extent {
  uint64_t first;
  uint64_t stop;
};

// Returns the elements of a tensor that `shard` holds, by the rule in docs/shards.md. Stored models
// depend on this rule, so it must never change.
Extent ExtentOn(Shard shard, std::string_view name, uint64_t elements) {
  uint64_t run = shard.index;
  for (const unsigned char byte : name) run += byte;
  run %= shard.count;
  const uint64_t blocks = (elements + kBlockElements - 1) / kBlockElements;
  const auto start = [&](uint64_t of) {
    return std::min(of * blocks / shard.count * kBlockElements, elements);
  };
  return {start(run), start(run + 1)};
}

}  // namespace

absl::Status AddChecked(const TensorSpec& spec, size_t bytes, Encoding compression,
                        Layout& layout) {
  GW_RETURN_IF_ERROR(layout.Add(spec, EncodingFor(spec, compression)));
  const Layout::Entry& entry = layout[layout.size() - 1];
  if (entry.is_alias() || bytes == entry.plain_bytes()) return absl::OkStatus();
  return Error(Reason::kInvalidTensor, "tensor ", Quoted(spec.name), " is ", FormatType(spec),
               ", which takes ", entry.plain_bytes(), " bytes, but it has ", bytes,
               ": check its shape and type");
}

Outgoing::~Outgoing() {
  uploads_.clear();
  loan_.reset();
  returned_.WaitForNotification();
}

absl::Status Outgoing::Add(const TensorView& tensor, std::string_view cut_as) {
  if (is_topk_) {
    if (options_.residuals == nullptr) return TopKNeedsRound();
    if (options_.overlap) return TopKHasNoOverlap();
    const TensorSpec& spec = tensor.spec;
    if (IsFloat(spec.dtype) && !spec.is_buffer && DenseElements(spec) > kLargestSentWhole)
      return AddTopK(tensor, cut_as);
  }
  Layout& checked = options_.shards == 1 ? uploads_[0].layout : whole_;
  GW_RETURN_IF_ERROR(AddChecked(tensor.spec, tensor.bytes.size(), options_.compression, checked));
  const Layout::Entry& entry = checked[checked.size() - 1];
  Residuals::Values residual;
  if (options_.residuals != nullptr && entry.encoding == Encoding::kInt8 && !entry.is_alias()) {
    residual = borrowed_.emplace_back(options_.residuals->Borrow(entry.spec.name, entry.elements));
  }
  if (cut_as.empty()) cut_as = checked[entry.owner].spec.name;
  for (uint32_t shard = 0; shard < options_.shards; ++shard) {
    ShardUpload& upload = uploads_[shard];
    const Extent extent = ExtentOn({shard, options_.shards}, cut_as, entry.elements);
    upload.bytes.push_back(
        entry.is_alias() ? nullptr : tensor.bytes.data() + extent.first * SizeOf(entry.spec.dtype));
    upload.residuals.push_back(residual ? residual->data() + extent.first : nullptr);
    if (options_.shards == 1) break;
    TensorSpec spec = entry.spec;
    spec.part = {std::exchange(spec.shape, {extent.stop - extent.first}), extent.first};
    GW_RETURN_IF_ERROR(upload.layout.Add(std::move(spec), entry.encoding));
  }
  return absl::OkStatus();
}

absl::Status Outgoing::Add(std::span<const TensorView> tensors, std::string_view cut_as) {
  while (!tensors.empty()) {
    const std::span<const TensorView> views = FirstTensor(tensors);
    GW_RETURN_IF_ERROR(views.size() == 1 ? Add(views[0], cut_as)
                                         : AddRows(views[0], views[1], cut_as));
    tensors = tensors.subspan(views.size());
  }
  return absl::OkStatus();
}

absl::Status Outgoing::AddTopK(const TensorView& tensor, std::string_view cut_as) {
  if (!tensor.spec.alias_of.empty()) {
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(tensor.spec.name),
                 " is an alias, and with topk tied tensors are sent under one name: leave it out");
  }
  GW_RETURN_IF_ERROR(AddChecked(tensor.spec, tensor.bytes.size(), Encoding::kNone, whole_));
  const Layout::Entry& entry = whole_[whole_.size() - 1];
  Residuals::Values residual = options_.residuals->Borrow(entry.spec.name, entry.elements);
  if (!residual) residual = std::make_shared<std::vector<float>>(entry.elements);
  for (uint32_t shard = 0; shard < options_.shards; ++shard) {
    const auto [first, stop] = ExtentOn({shard, options_.shards},
                                        cut_as.empty() ? entry.spec.name : cut_as, entry.elements);
    const std::string& bytes = packed_.emplace_back(PackTopK(
        entry.spec.dtype, tensor.bytes.data() + first * SizeOf(entry.spec.dtype), stop - first,
        residual->data() + first, options_.sends_drifts ? kDecayOfDrifts : 1));
    TensorSpec spec = entry.spec;
    if (options_.shards > 1) spec.part = {std::exchange(spec.shape, {stop - first}), first};
    ShardUpload& upload = uploads_[shard];
    GW_RETURN_IF_ERROR(upload.layout.Add(TopKSpec(std::move(spec), bytes.size())));
    upload.bytes.push_back(BytesOf(bytes).data());
    upload.residuals.push_back(nullptr);
  }
  return absl::OkStatus();
}

// Rows get no error feedback, because the next call sends other rows.
absl::Status Outgoing::AddRows(const TensorView& indices, const TensorView& rows,
                               std::string_view cut_as) {
  if (options_.shards == 1) {
    GW_RETURN_IF_ERROR(AddUncut(indices));
    return AddUncut(rows);
  }
  for (const TensorView* view : {&indices, &rows})
    GW_RETURN_IF_ERROR(AddChecked(view->spec, view->bytes.size(), options_.compression, whole_));
  const std::span all(reinterpret_cast<const int64_t*>(indices.bytes.data()), rows.spec.shape[0]);
  const RowGrid whole = RowGrid::Of(rows.spec);
  GW_RETURN_IF_ERROR(whole.Check(rows.spec.name, all));
  for (uint32_t shard = 0; shard < options_.shards; ++shard) {
    const Extent extent =
        ExtentOn({shard, options_.shards}, cut_as.empty() ? rows.spec.name : cut_as,
                 whole.stop_row() * whole.width());
    const RowGrid grid(extent.first, extent.stop - extent.first, whole.width());
    const auto rows_before = [&](uint64_t row) -> uint64_t {
      return std::ranges::lower_bound(all, static_cast<int64_t>(row)) - all.begin();
    };
    const uint64_t first = rows_before(grid.first_row());
    TensorSpec dense = DenseSpec(rows.spec);
    dense.part = {std::exchange(dense.shape, {extent.stop - extent.first}), extent.first};
    ShardUpload& upload = uploads_[shard];
    for (TensorSpec& spec : RowSpecs(dense, rows_before(grid.stop_row()) - first, grid.width())) {
      const Encoding encoding = EncodingFor(spec, options_.compression);
      GW_RETURN_IF_ERROR(upload.layout.Add(std::move(spec), encoding));
      upload.residuals.push_back(nullptr);
    }
    upload.bytes.push_back(indices.bytes.data() + first * sizeof(int64_t));
    upload.bytes.push_back(rows.bytes.data() + first * grid.width() * SizeOf(dense.dtype));
  }
  return absl::OkStatus();
}

absl::Status Outgoing::AddUncut(const TensorView& tensor) {
  for (ShardUpload& upload : uploads_) {
    GW_RETURN_IF_ERROR(
        AddChecked(tensor.spec, tensor.bytes.size(), options_.compression, upload.layout));
    upload.bytes.push_back(tensor.bytes.data());
    upload.residuals.push_back(nullptr);
  }
  return absl::OkStatus();
}

std::vector<TensorView> Outgoing::PartsOn(uint32_t shard) const {
  const ShardUpload& upload = uploads_[shard];
  std::vector<TensorView> parts;
  for (const Layout::Entry& entry : upload.layout)
    parts.push_back({entry.spec, {upload.bytes[parts.size()], entry.plain_bytes()}});
  return parts;
}

BundleWriter& Outgoing::Rewind(ShardUpload& upload, const BufferPool& pool) {
  if (upload.writer && !borrowed_.empty()) return *upload.writer;
  std::vector<OutgoingTensor> tensors;
  tensors.reserve(upload.layout.size());
  for (size_t i = 0; i < upload.layout.size(); ++i) {
    const Layout::Entry& entry = upload.layout[i];
    tensors.push_back({entry.spec.name,
                       entry.format(),
                       entry.own_elements(),
                       {loan_, upload.bytes[i]},
                       upload.residuals[i]});
  }
  return upload.writer.emplace(
      std::move(tensors), pool,
      options_.overlap ? OverlapChunkBytes(options_.compression) : kChunkBytes);
}

absl::Status Outgoing::WriteTo(Call& call, Message& request, const BufferPool& pool,
                               uint32_t shard) {
  ShardUpload& upload = uploads_[shard];
  BundleWriter& writer = Rewind(upload, pool);
  BundleSender sender(call, request, upload.layout, options_.overlap);
  for (size_t chunk = 0; !sender.done(); ++chunk) {
    absl::Cord data;
    if (chunk < upload.made.size()) {
      data = upload.made[chunk];
    } else if (!writer.done()) {
      if (options_.await_tensor) GW_RETURN_IF_ERROR(options_.await_tensor(writer.NextEnd().tensor));
      GW_ASSIGN_OR_RETURN(data, writer.Next());
      if (!borrowed_.empty()) upload.made.push_back(data);
    }
    progress_.Report(shard, sender.bytes_sent() + data.size(), upload.layout.wire_bytes());
    if (!sender.Write(std::move(data))) return absl::OkStatus();
  }
  return options_.after_last_chunk ? options_.after_last_chunk(call) : absl::OkStatus();
}

}  // namespace gradwire::internal
