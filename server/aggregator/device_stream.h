// Moves one slice's values between host memory and the device. Device::Run lends a DeviceStream to
// each piece of work.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/codec/format.h"
#include "server/aggregator/device.h"

namespace gradwire::server {

// Returns a flat tensor that views host memory without owning it.
at::Tensor HostView(const std::byte* data, int64_t count, at::ScalarType type);

// A device stream, with scratch memory for one slice at a time. The memory is allocated at startup,
// so that a GPU that fills up later cannot stop a step halfway.
class DeviceStream {
 public:
  explicit DeviceStream(const Device& device);

  c10::Stream handle() const { return stream_; }

  // These return views of two separate scratch buffers, each of which can hold one slice.
  at::Tensor Sums(int64_t count, at::ScalarType type) const;
  at::Tensor Spare(int64_t count, at::ScalarType type) const;

  // Divides `values` in place, with correct rounding. Given a plain number, CUDA's kernel would
  // multiply by its reciprocal instead, so that the mean of equal values could differ from them.
  void Divide(const at::Tensor& values, double divisor) const;

  // Returns the decoded values on the device. They are read-only, and valid until the next Load.
  // The bytes are copied to the device still encoded, and are decoded there.
  at::Tensor Load(const std::byte* wire, Format format, int64_t count, at::ScalarType type);
  // Writes `values` to the host as `dtype`, by the next Flush at the latest.
  void Store(const at::Tensor& values, DataType dtype, std::byte* output);

  // Waits for the stream, and completes the stores.
  void Flush();
  // Discards the pending stores. Call it after a failure, because their outputs may have been freed
  // by the next Flush.
  void Abandon() { stores_.clear(); }

 private:
  struct PendingStore {
    const void* pinned;
    std::byte* output;
    size_t size;
  };

  // Returns the next `size` bytes of the pinned host buffer, flushing first if it is full.
  at::Tensor ClaimPinned(int64_t size);
  at::Tensor Upload(const std::byte* wire, int64_t size);

  const Device& device_;
  c10::Stream stream_;
  // These are all byte tensors. `loaded_` holds the result of Load, and `transit_` holds data on
  // the device that is being copied from or to `pinned_`.
  at::Tensor sums_, spare_, loaded_, transit_, divisor_, pinned_;
  int64_t pinned_used_ = 0;
  std::vector<PendingStore> stores_;
};

}  // namespace gradwire::server
