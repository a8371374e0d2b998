// Detects writes: changes that a program makes to its weights outside the optimizer, such as
// clamping. Optimizer sends them with its next step, so that the server applies them too.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "client/cpp/destination.h"

namespace gradwire::internal {

// One tensor that has been written to. `tensor` is its index among the weights.
struct Written {
  uint32_t tensor;
  // The tensor's values. They are copied because the server's reply overwrites the weights.
  std::vector<std::byte> values;
  // The same values, with NaN for each element that is known to be unwritten. If this is empty,
  // `values` is sent instead.
  std::vector<std::byte> masked;

  // Returns the write in the form that a step sends: a buffer named "value/NAME".
  TensorView ForStep(TensorSpec spec) const;
};

// What is known of the values that the server has of one tensor.
struct WatchedTensor {
  // Records `bytes`, whose checksum may be `known` already. See Writes for `masks`.
  void NoteCurrent(DataType dtype, std::span<const std::byte> bytes, bool masks,
                   std::optional<uint64_t> known = std::nullopt);
  bool HasChanged(DataType dtype, std::span<const std::byte> bytes) const;
  Written Capture(uint32_t tensor, DataType dtype, std::span<const std::byte> bytes) const;

  bool watched = false;
  // True if it has been written to between two steps, and so probably will be again.
  bool usual = false;
  uint64_t checksum = 0;
  std::vector<std::byte> copy;
};

// Finds the weights that have been written to, by comparing checksums. Buffers that every step
// sends anyway are not watched.
class Writes {
 public:
  // Set `masks` if the worker's weights may be older than the server's, or rounded by compression.
  // Writes then keeps a copy of each float tensor marked by MarkWrittenBetweenSteps, so that a step
  // overwrites only the written elements on the server.
  Writes(const Targets& weights, bool masks);

  // These record that the server has the current values of one tensor, or of all tensors.
  // `received` is the checksum of the values that a reply has just written, which saves a pass.
  void NoteCurrent(uint32_t tensor, std::optional<uint64_t> received = std::nullopt);
  void NoteAllCurrent();
  void MarkWrittenBetweenSteps(uint32_t tensor) { tensors_[tensor].usual = true; }

  // Returns the tensors that have changed since they were last noted as current.
  std::vector<Written> Find() const;
  // Returns true if `written` looks like a loaded checkpoint: every watched tensor has changed, and
  // none was ever written to between steps.
  bool LookLoaded(const std::vector<Written>& written) const;

 private:
  const Targets& weights_;
  const bool masks_;
  // False if tensors overlap, so that one may have changed after it was received.
  bool have_own_memory_ = true;
  std::vector<WatchedTensor> tensors_;
};

}  // namespace gradwire::internal
