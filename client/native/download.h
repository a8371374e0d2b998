// Receives one response for Python, with the bundle that it may start. Unlike Incoming, it gets the
// tensors' memory a few tensors at a time, because Python opens some tensors only when they are
// due.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cpp/checksum_decoder.h"
#include "client/native/python.h"
#include "client/native/rpc.h"
#include "common/tensor/bundle_reader.h"

namespace gradwire::native {

// Call Read. If the response has a chunk, go on with ReadSpecs, Begin, the two Fills in the order
// of the tensors, and End. These fail with Ended() if the call ends, and report progress to
// `meter`.
class Download {
 public:
  explicit Download(std::shared_ptr<Rpc> rpc)
      : rpc_(std::move(rpc)), response_(rpc_->NewResponse()) {}

  absl::Status Read();
  bool has_chunk() const { return has_chunk_; }
  // Returns the serialized fields, other than chunks, that have arrived since the last call.
  std::string TakeFields() { return std::exchange(fields_, {}); }

  // Returns all the specs, as one serialized TensorChunk.
  absl::StatusOr<std::string> ReadSpecs();
  void Begin(std::shared_ptr<Layout> layout, bool finds_checksums);
  // Null before Begin.
  const Layout* layout() const { return layout_.get(); }
  // Decodes the next tensors, whose indices start at `first`. A null one is discarded.
  absl::Status FillTensors(size_t first, std::span<std::byte* const> tensors, PyObject* meter);
  // Copies the next bytes as they are.
  absl::Status FillBytes(std::span<std::byte> bytes, PyObject* meter);
  absl::Status End(PyObject* meter);
  const std::optional<internal::ChecksumDecoder>& checksums() const { return checksums_; }

 private:
  // Reads the next message, which must have a chunk.
  absl::Status Advance();
  // Passes the next `size` bytes through the reader. `copy`, unless it is null, gets them too.
  absl::Status Consume(uint64_t size, std::byte* copy, PyObject* meter);
  absl::Status Decode(const Run& run);

  const std::shared_ptr<Rpc> rpc_;
  const std::unique_ptr<Message> response_;
  std::string fields_;
  bool has_chunk_ = false;
  std::string specs_;
  // The part of the latest chunk that has not been consumed.
  absl::Cord data_;
  bool last_ = false;
  uint64_t consumed_ = 0;
  uint64_t reported_ = 0;

  std::shared_ptr<Layout> layout_;
  std::unique_ptr<BundleReader> reader_;
  std::optional<internal::ChecksumDecoder> checksums_;
  // The arguments of the FillTensors in progress.
  size_t first_ = 0;
  std::span<std::byte* const> tensors_;
};

}  // namespace gradwire::native
