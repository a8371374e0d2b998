#include "server/aggregator/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <charconv>

#include "server/aggregator/device_stream.h"
#include "server/aggregator/driver.h"

namespace gradwire::server {
namespace {

// On a CPU, a slice's sum, weights and state fit in a 1 MiB L2 cache. On a GPU, slices are large
// enough that kernel launches and synchronization cost little compared with the copies.
constexpr size_t kCpuSliceElements = 64 * kBlockElements;
constexpr size_t kGpuSliceElements = 1024 * kBlockElements;
// More streams than this would only queue for the same host-to-GPU link, and each one pins host
// memory.
constexpr size_t kMaxGpuStreams = 8;

std::string UnusableGpu() {
  return at::detail::getCUDAHooks().isBuilt() && !at::hasCUDA() ? DescribeUnusableGpu() : "";
}

// Throws DeviceLost after a sticky CUDA error, which is one that makes every later call fail too.
void CheckNotLost(const DeviceStream& stream) try {
  if (stream.handle().device().is_cuda()) stream.handle().synchronize();
} catch (const c10::Error& error) {
  throw DeviceLost(error.what_without_backtrace());
}

at::Device ChooseDevice(const std::string& name) {
  if (name == "cpu" || (name == "auto" && !WhyNoGpu().empty() && UnusableGpu().empty()))
    return at::kCPU;
  size_t index = 0;
  if (name != "auto" && name != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const char* end = name.data() + name.size();
    if (!name.starts_with(kPrefix) ||
        std::from_chars(name.data() + kPrefix.size(), end, index) != std::from_chars_result{end}) {
      throw std::invalid_argument("unknown device: use auto, cpu, cuda or cuda:N");
    }
  }
  if (const std::string why = WhyNoGpu(); !why.empty()) {
    throw std::invalid_argument(why + "; use --device cpu to run without a GPU");
  }
  if (index >= at::getNumGPUs()) {
    throw std::invalid_argument("there is no such GPU: the last one is cuda:" +
                                std::to_string(at::getNumGPUs() - 1));
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

}  // namespace

std::string WhyNoGpu() {
  if (!at::detail::getCUDAHooks().isBuilt()) {
    return "this LibTorch has no CUDA (install the wheel beside a PyTorch for CUDA, or run ./dev "
           "build --cuda)";
  }
  if (std::string why = UnusableGpu(); !why.empty()) return why;
  if (!at::hasCUDA()) return "no GPU was found (check nvidia-smi and CUDA_VISIBLE_DEVICES)";
  return "";
}

at::ScalarType ScalarTypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::kFloat32:
      return at::kFloat;
    case DataType::kFloat64:
      return at::kDouble;
    case DataType::kFloat16:
      return at::kHalf;
    case DataType::kBFloat16:
      return at::kBFloat16;
    default:
      throw std::logic_error("only floating-point tensors can be used on the device");
  }
}

Device::Device(AggregatorOptions options)
    : options_(std::move(options)), id_(ChooseDevice(options_.device)) {
  if (options_.slice_elements == 0) {
    options_.slice_elements = id_.is_cuda() ? kGpuSliceElements : kCpuSliceElements;
  }
  // Slices already run in parallel. OpenMP threads within a slice would only spin, and take CPU
  // time from gRPC.
  at::set_num_threads(1);
  const size_t streams =
      id_.is_cuda() ? std::min(options_.streams, kMaxGpuStreams) : options_.streams;
  WithAten([&] {
    at::globalContext().lazyInitDevice(id_.type());
    while (free_streams_.size() < streams)
      free_streams_.push_back(std::make_unique<DeviceStream>(*this));
  });
  // Run a kernel, so that a build without code for this GPU fails at startup and not in the first
  // round.
  Run([](DeviceStream& stream) { stream.Sums(1, at::kFloat).fill_(1).mul_(2); });
}

Device::~Device() = default;

std::optional<GpuMemory> Device::gpu_memory() const {
  if (!id_.is_cuda()) return std::nullopt;
  const auto stats = at::getDeviceAllocator(id_.type())->getDeviceStats(id_.index());
  constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return GpuMemory{static_cast<uint64_t>(stats.allocated_bytes[kAll].current),
                   static_cast<uint64_t>(stats.reserved_bytes[kAll].current)};
}

at::Tensor Device::Allocate(uint64_t elements, at::ScalarType type) const {
  const auto length = static_cast<int64_t>(elements);
  const auto tensor_options = at::TensorOptions(type).device(id_);
  if (id_.is_cuda() || !options_.allocate) return at::empty({length}, tensor_options);
  const std::shared_ptr<std::byte> memory = options_.allocate(elements * at::elementSize(type));
  return at::from_blob(memory.get(), {length}, [memory](void*) {}, tensor_options);
}

void Device::ReleaseUnusedMemory() const noexcept try {
  if (!id_.is_cuda()) return;
  const c10::DeviceGuard on_device(id_);
  at::getDeviceAllocator(id_.type())->emptyCache();
} catch (const std::exception&) {
  // Only a GPU that has failed gets here, and the next Run reports that.
  return;
}

void Device::Run(const std::function<void(DeviceStream&)>& work) {
  std::unique_lock lock(mutex_);
  stream_freed_.wait(lock, [&] { return !free_streams_.empty(); });
  std::unique_ptr<DeviceStream> stream = std::move(free_streams_.back());
  free_streams_.pop_back();
  lock.unlock();
  const auto give_back = c10::make_scope_exit([&] {
    lock.lock();
    free_streams_.push_back(std::move(stream));
    stream_freed_.notify_one();
  });
  WithAten([&] {
    at::internal::lazy_init_num_threads();
    const c10::StreamGuard on_stream(stream->handle());
    try {
      work(*stream);
      stream->Flush();
    } catch (...) {
      stream->Abandon();
      CheckNotLost(*stream);
      throw;
    }
  });
}

}  // namespace gradwire::server
