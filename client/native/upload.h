// Sends one bundle for Python. Unlike Outgoing, it gets the tensors' memory a few tensors at a
// time, because Python makes some tensors only when they are due.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "client/cpp/transport/bundle_sender.h"
#include "client/native/python.h"
#include "client/native/rpc.h"
#include "common/tensor/bundle_writer.h"

namespace gradwire::native {

using Chunks = std::vector<absl::Cord>;

// No write uses the caller's memory after it returns, so Ctrl-C never has to wait for a stalled
// socket. Writes do nothing once the call has ended. They report their progress to `meter`.
class Upload {
 public:
  Upload(std::shared_ptr<Rpc> rpc, std::unique_ptr<Message> request, std::shared_ptr<Layout> layout,
         size_t chunk_bytes);

  const Layout& layout() const { return *layout_; }
  // Whether more bytes are wanted.
  bool is_open() const { return sender_.has_value(); }

  // Encodes and sends the tensors from index `first` on. `residuals` is empty, or has an entry for
  // each tensor, which may be null.
  //
  // Encoding updates the residuals, so it must happen only once. With residuals, it therefore goes
  // on even if the call has ended, and `kept` gets the chunks, for a retry to pass to WriteChunks.
  absl::Status WriteTensors(size_t first, std::span<std::byte* const> tensors,
                            std::span<std::byte* const> residuals, Chunks& kept, PyObject* meter);
  void WriteChunks(const Chunks& chunks, PyObject* meter);
  // Sends bytes that are already in their wire encoding.
  absl::Status WriteBytes(std::span<const std::byte> bytes, PyObject* meter);

 private:
  absl::Status WriteAll(std::vector<OutgoingTensor> tensors, Chunks* kept, PyObject* meter);
  // Joins small pieces into chunks. `borrowed` is true if the piece may point into the caller's
  // memory.
  void Append(absl::Cord piece, bool borrowed, PyObject* meter);
  void Flush(bool borrowed, PyObject* meter);

  const std::shared_ptr<Rpc> rpc_;
  const std::unique_ptr<Message> request_;
  const std::shared_ptr<Layout> layout_;
  const size_t chunk_bytes_;
  std::optional<internal::BundleSender> sender_;
  absl::Cord pending_;
};

}  // namespace gradwire::native
