// Writes tensor specs to TensorChunk messages and reads them back, for the server and the C++
// client.
#pragma once

#include "absl/status/status.h"
#include "common/tensor/layout.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::wire {

// Whether `chunk` ends the list of specs. All specs must come before or with the first byte of
// data.
inline bool EndsSpecs(const v1::TensorChunk& chunk) {
  return chunk.last() || !chunk.data().empty() || chunk.has_shared() || chunk.stripe() != 0;
}

// Returns the value with which a request asks for `encoding`. INT8 is requested as
// ENCODING_INT8_ALL, so that it also applies to 16-bit floats. Top-k is a sparse form and not an
// encoding, so the tensors beside it are exact.
constexpr v1::Encoding AskFor(Encoding encoding) {
  if (encoding == Encoding::kTopK) return v1::ENCODING_UNSPECIFIED;
  return encoding == Encoding::kInt8 ? v1::ENCODING_INT8_ALL : static_cast<v1::Encoding>(encoding);
}

constexpr Encoding FromProto(v1::Encoding encoding) {
  return encoding == v1::ENCODING_INT8_ALL ? Encoding::kInt8 : static_cast<Encoding>(encoding);
}

// Validates the specs in `chunk` and appends them to `layout`.
absl::Status AddSpecs(const v1::TensorChunk& chunk, Layout& layout);
// Returns true if the specs in `chunk` are those of `layout`, from index `first` on, and the chunk
// does not end the list before the layout's end. It is much cheaper than AddSpecs.
bool RepeatsSpecs(const v1::TensorChunk& chunk, const Layout& layout, size_t first);

// Adds specs to one chunk, up to kListBytesPerMessage.
class SpecPacker {
 public:
  explicit SpecPacker(v1::TensorChunk& chunk) : chunk_(chunk) {}

  // Returns false, and adds nothing, if the chunk is full. The spec must then go in the next chunk.
  [[nodiscard]] bool Add(const TensorSpec& spec, Encoding encoding);

 private:
  v1::TensorChunk& chunk_;
  size_t bytes_ = 0;
};

}  // namespace gradwire::wire
