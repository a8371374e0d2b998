// The receiving side of a transfer, in the server and the C++ client. A bundle is an ordered list
// of tensors whose bytes are sent back to back, in chunks that may be cut anywhere.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "common/tensor/layout.h"

namespace gradwire {

// Consecutive elements of one tensor, still encoded. A run consists of whole units (see Format), so
// it can be decoded alone. `tensor` is an index into the layout, and `wire` may be unaligned.
struct Run {
  size_t tensor;
  uint64_t first_element;
  uint64_t elements;
  const std::byte* wire;
};

// Turns a bundle's bytes, which may be cut anywhere, into runs, and passes the runs to a sink in
// order. A run points into the input: only a unit that straddles a cut is copied.
class BundleReader {
 public:
  // A run's bytes are valid only during the call.
  using Sink = absl::AnyInvocable<absl::Status(const Run&)>;

  // `layout` must outlive the reader.
  BundleReader(const Layout& layout, Sink sink);

  // Reads the bundle's next bytes. Fails if they exceed the declared size, or if the sink fails.
  absl::Status Consume(const absl::Cord& bytes);
  // Fails unless every byte that the layout declares has been consumed.
  absl::Status Finish() const;

 private:
  absl::Status ConsumePiece(std::string_view piece);
  absl::Status Emit(const void* wire, uint64_t elements);
  void SkipFinishedTensors();

  const Layout& layout_;
  Sink sink_;
  Position next_;
  uint64_t received_ = 0;
  // Collects a unit that is split across pieces. An FP16 block is the largest unit.
  std::array<std::byte, kFp16BlockBytes> straddler_;
  size_t straddler_size_ = 0;
};

// Decodes `run` into the right offset of its tensor, whose decoded bytes start at `tensor`.
// `on_values`, if given, sees the decoded bytes a batch at a time, while they are in the cache.
using OnValues = absl::FunctionRef<void(std::span<const std::byte>)>;
absl::Status DecodeRun(const Layout& layout, const Run& run, std::byte* tensor,
                       std::optional<OnValues> on_values = std::nullopt);

}  // namespace gradwire
