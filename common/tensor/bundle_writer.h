#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "common/base/limits.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/layout.h"

namespace gradwire {

struct OutgoingTensor {
  // For messages; it must outlive the writer.
  std::string_view name;
  Format format;
  // 0 for an alias.
  uint64_t elements = 0;
  ConstBuffer plain;
  // As in Encode: one for each element, or null.
  float* residual = nullptr;
};

// With overlap nothing comes down until a chunk has gone up, so a smaller one starts it sooner.
constexpr size_t OverlapChunkBytes(Encoding encoding) {
  return Format{DataType::kFloat32, encoding}.Bytes(256 * kBlockElements);
}

// Cuts tensors into the chunks of a bundle.
//
// Exact tensors are not copied: a chunk points into them, and holds a share of `plain` for as long
// as anyone, gRPC included, holds the chunk. Encoded ones go through a pooled buffer.
class BundleWriter {
 public:
  BundleWriter(std::vector<OutgoingTensor> tensors, BufferPool pool,
               size_t chunk_bytes = kChunkBytes);

  // True from the start when there are no bytes.
  bool done() const { return plan_.empty(); }
  // Where the next chunk ends: nothing at or after it is read yet. Not when done.
  Position NextEnd() const;
  absl::StatusOr<absl::Cord> Next();

 private:
  struct Span {
    Position start;
    uint64_t elements;
  };

  void PlanNext();

  std::vector<OutgoingTensor> tensors_;
  BufferPool pool_;
  size_t chunk_bytes_;
  Position cursor_;
  std::vector<Span> plan_;
  size_t encoded_bytes_ = 0;
};

}  // namespace gradwire
