#include "client/native/download.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/status_macros.h"

namespace gradwire::native {

absl::Status Download::Read() {
  if (!rpc_->call().Read(*response_)) return Ended();
  has_chunk_ = internal::HasChunk(*response_);
  if (has_chunk_) {
    v1::TensorChunk& chunk = internal::MutableChunk(*response_);
    data_ = chunk.data();
    last_ = chunk.last();
    chunk.clear_data();
    chunk.clear_last();
    if (!reader_) chunk.AppendToString(&specs_);
    // The merged response keeps a chunk that has only `last` set.
    chunk.Clear();
    chunk.set_last(true);
  }
  response_->AppendToString(&fields_);
  return absl::OkStatus();
}

absl::StatusOr<std::string> Download::ReadSpecs() {
  while (data_.empty() && !last_) GW_RETURN_IF_ERROR(Advance());
  return std::move(specs_);
}

void Download::Begin(std::shared_ptr<Layout> layout, bool finds_checksums) {
  layout_ = std::move(layout);
  reader_ =
      std::make_unique<BundleReader>(*layout_, [this](const Run& run) { return Decode(run); });
  if (finds_checksums) checksums_.emplace(*layout_);
}

absl::Status Download::FillTensors(size_t first, std::span<std::byte* const> tensors,
                                   PyObject* meter) {
  uint64_t size = 0;
  for (size_t i = 0; i < tensors.size(); ++i) size += (*layout_)[first + i].wire_bytes();
  first_ = first;
  tensors_ = tensors;
  return Consume(size, nullptr, meter);
}

absl::Status Download::FillBytes(std::span<std::byte> bytes, PyObject* meter) {
  tensors_ = {};
  return Consume(bytes.size(), bytes.data(), meter);
}

absl::Status Download::End(PyObject* meter) {
  tensors_ = {};
  while (data_.empty() && !last_) GW_RETURN_IF_ERROR(Advance());
  if (layout_->wire_bytes() == 0) Report(meter, 0, 0);
  // The reader refuses any bytes that are left over.
  GW_RETURN_IF_ERROR(reader_->Consume(std::exchange(data_, {})));
  return reader_->Finish();
}

absl::Status Download::Advance() {
  if (!last_) {
    GW_RETURN_IF_ERROR(Read());
    if (has_chunk_) return absl::OkStatus();
  }
  return absl::UnavailableError("the server ended the call in the middle of a bundle");
}

absl::Status Download::Consume(uint64_t size, std::byte* copy, PyObject* meter) {
  while (size > 0) {
    if (data_.empty()) GW_RETURN_IF_ERROR(Advance());
    if (consumed_ == reported_) {
      // A chunk in shared memory can be large, and progress and signals should not wait for it.
      reported_ += std::min<uint64_t>(data_.size(), kChunkBytes);
      if (!Report(meter, reported_, layout_->wire_bytes())) return Ended();
    }
    const absl::Cord taken = data_.Subcord(0, std::min(size, reported_ - consumed_));
    data_.RemovePrefix(taken.size());
    size -= taken.size();
    consumed_ += taken.size();
    GW_RETURN_IF_ERROR(reader_->Consume(taken));
    if (copy == nullptr) continue;
    for (const std::string_view piece : taken.Chunks())
      copy = std::ranges::copy(std::as_bytes(std::span(piece)), copy).out;
  }
  return absl::OkStatus();
}

absl::Status Download::Decode(const Run& run) {
  const size_t index = run.tensor - first_;
  if (index >= tensors_.size() || tensors_[index] == nullptr) return absl::OkStatus();
  return checksums_ ? checksums_->Decode(run, tensors_[index])
                    : DecodeRun(*layout_, run, tensors_[index]);
}

}  // namespace gradwire::native
