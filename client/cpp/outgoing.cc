#include "client/cpp/outgoing.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "gradwire/error.h"

namespace gradwire::internal {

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
  loan_.reset();
  returned_.WaitForNotification();
}

absl::Status Outgoing::Add(const TensorView& tensor) {
  bytes_.push_back(tensor.bytes.data());
  return AddChecked(tensor.spec, tensor.bytes.size(), compression_, layout_);
}

absl::Status Outgoing::Add(std::span<const TensorView> tensors) {
  for (const TensorView& tensor : tensors) GW_RETURN_IF_ERROR(Add(tensor));
  return absl::OkStatus();
}

absl::Status Outgoing::ForEachChunk(const BufferPool& pool, v1::TensorChunk& chunk,
                                    absl::FunctionRef<bool()> write) const {
  std::vector<OutgoingTensor> tensors;
  tensors.reserve(layout_.size());
  for (size_t i = 0; i < layout_.size(); ++i) {
    const Layout::Entry& entry = layout_[i];
    tensors.push_back({entry.spec.name, entry.format(), entry.own_elements(), {loan_, bytes_[i]}});
  }
  BundleWriter writer(std::move(tensors), pool);
  size_t specs_sent = 0;
  uint64_t bytes_sent = 0;
  do {
    chunk.Clear();
    wire::SpecPacker packer(chunk);
    while (specs_sent < layout_.size() &&
           packer.Add(layout_[specs_sent].spec, layout_[specs_sent].encoding)) {
      ++specs_sent;
    }
    if (specs_sent == layout_.size()) {
      if (!writer.done()) {
        GW_ASSIGN_OR_RETURN(const absl::Cord data, writer.Next());
        chunk.set_data(data);
        if (progress_) progress_(bytes_sent += data.size(), layout_.wire_bytes());
      }
      chunk.set_last(writer.done());
    }
  } while (write() && !chunk.last());
  return absl::OkStatus();
}

}  // namespace gradwire::internal
