// The CPU or GPU on which the aggregator computes. The rest of server/aggregator allocates its
// state and runs its ATen operations through Device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "server/aggregator/torch_aggregator.h"

namespace gradwire::server {

class DeviceStream;

// The arithmetic treats a complex tensor as a real one with twice as many elements.
constexpr uint64_t FloatsPerElement(DataType dtype) { return IsComplex(dtype) ? 2 : 1; }

// Returns ATen's type for a real floating-point type. Throws for any other type.
at::ScalarType ScalarTypeOf(DataType dtype);

// Runs `work` with no autograd, and turns LibTorch's exceptions into those of aggregator.h.
template <typename Work>
auto WithAten(const Work& work) {
  try {
    const c10::InferenceMode no_autograd;
    return work();
  } catch (const c10::OutOfMemoryError& error) {
    throw DeviceFull(error.what_without_backtrace());
  } catch (const c10::AcceleratorError& error) {
    // The driver needs memory of its own, as when it loads a kernel on that kernel's first use.
    constexpr int32_t kCudaErrorMemoryAllocation = 2;
    if (error.get_error_code() == kCudaErrorMemoryAllocation)
      throw DeviceFull("The CUDA driver is out of memory.");
    throw std::runtime_error(error.what_without_backtrace());
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
}

// One device, with a pool of streams on which slices run concurrently. Thread-safe.
class Device {
 public:
  explicit Device(AggregatorOptions options);
  ~Device();

  at::Device id() const { return id_; }
  const AggregatorOptions& options() const { return options_; }
  // Returns false if the device computes directly on host memory, without copies.
  bool has_own_memory() const { return id_.is_cuda() || options_.emulate_device_memory; }
  uint64_t slice_elements() const { return options_.slice_elements; }
  std::optional<GpuMemory> gpu_memory() const;

  // Returns a flat, uninitialized tensor on the device, for state that outlives a slice.
  at::Tensor Allocate(uint64_t elements, at::ScalarType type) const;
  // Gives the GPU memory of freed tensors back to the driver. LibTorch otherwise keeps it for
  // reuse, where neither other processes nor the driver can have it. This waits for all work on the
  // GPU.
  void ReleaseUnusedMemory() const noexcept;

  // Waits for a free stream, runs `work` on it, and returns when the device has finished.
  void Run(const std::function<void(DeviceStream&)>& work);

 private:
  AggregatorOptions options_;
  at::Device id_;
  std::mutex mutex_;
  std::condition_variable stream_freed_;
  std::vector<std::unique_ptr<DeviceStream>> free_streams_;
};

}  // namespace gradwire::server
