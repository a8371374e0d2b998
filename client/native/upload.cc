#include "client/native/upload.h"

#include <algorithm>

#include "common/base/status_macros.h"

namespace gradwire::native {

Upload::Upload(std::shared_ptr<Rpc> rpc, std::unique_ptr<Message> request,
               std::shared_ptr<Layout> layout, size_t chunk_bytes)
    : rpc_(std::move(rpc)),
      request_(std::move(request)),
      layout_(std::move(layout)),
      chunk_bytes_(chunk_bytes),
      sender_(std::in_place, rpc_->call(), *request_, *layout_,
              /*overlap=*/chunk_bytes < kChunkBytes) {}

absl::Status Upload::WriteTensors(size_t first, std::span<std::byte* const> tensors,
                                  std::span<std::byte* const> residuals, Chunks& kept,
                                  PyObject* meter) {
  std::vector<OutgoingTensor> outgoing;
  outgoing.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Layout::Entry& entry = layout()[first + i];
    OutgoingTensor& tensor =
        outgoing.emplace_back(entry.spec.name, entry.format(), entry.own_elements(),
                              ConstBuffer(ConstBuffer(), tensors[i]));
    if (residuals.empty()) continue;
    tensor.residual = reinterpret_cast<float*>(residuals[i]);
    if (entry.encoding != Encoding::kNone) continue;
    // The kept chunks outlast this call, so they cannot point into the caller's memory.
    const Buffer copy = rpc_->pool().Allocate(entry.plain_bytes());
    std::copy_n(tensors[i], entry.plain_bytes(), copy.get());
    tensor.plain = copy;
  }
  return WriteAll(std::move(outgoing), residuals.empty() ? nullptr : &kept, meter);
}

void Upload::WriteChunks(const Chunks& chunks, PyObject* meter) {
  for (const absl::Cord& chunk : chunks) Append(chunk, /*borrowed=*/false, meter);
}

absl::Status Upload::WriteBytes(std::span<const std::byte> bytes, PyObject* meter) {
  return WriteAll({{"", {DataType::kUInt8}, bytes.size(), {ConstBuffer(), bytes.data()}}}, nullptr,
                  meter);
}

absl::Status Upload::WriteAll(std::vector<OutgoingTensor> tensors, Chunks* kept, PyObject* meter) {
  const bool borrowed =
      kept == nullptr && std::ranges::any_of(tensors, [](const OutgoingTensor& each) {
        return each.format.encoding == Encoding::kNone;
      });
  BundleWriter writer(std::move(tensors), rpc_->pool(), chunk_bytes_);
  // A bundle with no bytes still needs its one chunk.
  if (writer.done()) Append({}, /*borrowed=*/false, meter);
  while (!writer.done() && (is_open() || kept != nullptr) && CheckSignals()) {
    GW_ASSIGN_OR_RETURN(absl::Cord chunk, writer.Next());
    if (kept != nullptr) kept->push_back(chunk);
    Append(std::move(chunk), borrowed, meter);
  }
  return absl::OkStatus();
}

void Upload::Append(absl::Cord piece, bool borrowed, PyObject* meter) {
  if (!pending_.empty() && pending_.size() + piece.size() > chunk_bytes_)
    Flush(/*borrowed=*/false, meter);
  if (!sender_) return;
  const size_t size = pending_.size() + piece.size();
  if (size > chunk_bytes_ / 2 || sender_->bytes_sent() + size >= layout_->wire_bytes()) {
    pending_.Append(std::move(piece));
    Flush(borrowed, meter);
  } else {
    pending_.Append(std::string(piece));
  }
}

void Upload::Flush(bool borrowed, PyObject* meter) {
  absl::Cord chunk = std::exchange(pending_, {});
  if (!sender_) return;
  const bool goes_on = Report(meter, sender_->bytes_sent() + chunk.size(), layout_->wire_bytes()) &&
                       sender_->Write(std::move(chunk), borrowed) && !sender_->done();
  if (!goes_on) sender_.reset();
}

}  // namespace gradwire::native
