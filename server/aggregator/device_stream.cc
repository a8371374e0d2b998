#include "server/aggregator/device_stream.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>

namespace gradwire::server {
namespace {

// The pinned buffer holds this many float64 slices, so that the host fills one part of it while
// the device reads another.
constexpr int64_t kPinnedSlices = 2;
constexpr int64_t kPinnedAlignment = 64;

c10::Stream NewStream(at::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

// Views the start of a byte buffer as `count` elements of `type`.
at::Tensor Front(const at::Tensor& bytes, int64_t count, at::ScalarType type) {
  if (bytes.is_cpu()) return HostView(static_cast<const std::byte*>(bytes.data_ptr()), count, type);
  return bytes.narrow(0, 0, count * static_cast<int64_t>(at::elementSize(type))).view(type);
}

// Decodes `blocks` blocks of `length` elements each into `values`, starting at `first_block`. On
// the wire, a block is a float32 scale followed by its unscaled elements.
void DecodeBlocks(Format format, const at::Tensor& wire, int64_t first_block, int64_t blocks,
                  int64_t length, const at::Tensor& values) {
  if (blocks == 0 || length == 0) return;
  const at::ScalarType type = format.encoding == Encoding::kFp16 ? at::kHalf : at::kChar;
  const auto scale_width = static_cast<int64_t>(kScaleBytes / at::elementSize(type));
  const at::Tensor rows = wire.narrow(0, first_block * static_cast<int64_t>(format.unit_bytes()),
                                      blocks * static_cast<int64_t>(format.Bytes(length)));
  const at::Tensor unscaled = rows.view(type).view({blocks, -1}).narrow(1, scale_width, length);
  // The size of a short last block may not be a multiple of 4 bytes. Truncating it is safe, because
  // such a block is always decoded on its own.
  const at::Tensor scales =
      rows.narrow(0, 0, rows.numel() / 4 * 4).view(at::kFloat).view({blocks, -1}).narrow(1, 0, 1);
  values.narrow(0, first_block * static_cast<int64_t>(kBlockElements), blocks * length)
      .view({blocks, length})
      .copy_(unscaled)
      .mul_(scales);
}

}  // namespace

at::Tensor HostView(const std::byte* data, int64_t count, at::ScalarType type) {
  return at::from_blob(const_cast<std::byte*>(data), {count}, type);
}

DeviceStream::DeviceStream(const Device& device)
    : device_(device), stream_(NewStream(device.id())) {
  const c10::StreamGuard on_stream(stream_);
  const auto size = static_cast<int64_t>(device.slice_elements() * sizeof(double));
  for (at::Tensor* scratch : {&sums_, &spare_, &loaded_, &transit_}) {
    *scratch = at::empty({size}, at::TensorOptions(at::kByte).device(device.id()));
  }
  divisor_ = at::empty({sizeof(double)}, sums_.options());
  if (device.has_own_memory()) {
    pinned_ = at::empty({kPinnedSlices * size},
                        at::TensorOptions(at::kByte).pinned_memory(device.id().is_cuda()));
  }
}

at::Tensor DeviceStream::Sums(int64_t count, at::ScalarType type) const {
  return Front(sums_, count, type);
}

at::Tensor DeviceStream::Spare(int64_t count, at::ScalarType type) const {
  return Front(spare_, count, type);
}

void DeviceStream::Divide(const at::Tensor& values, double divisor) const {
  if (values.is_cpu()) {
    values.div_(divisor);
  } else {
    values.div_(Front(divisor_, 1, values.scalar_type()).fill_(divisor));
  }
}

at::Tensor DeviceStream::Load(const std::byte* wire, Format format, int64_t count,
                              at::ScalarType type) {
  const bool in_place = !device_.has_own_memory();
  const auto size = static_cast<int64_t>(format.Bytes(count));
  if (format.has_blocks()) {
    constexpr auto kBlock = static_cast<int64_t>(kBlockElements);
    // Blocks may lie at any address, and ATen needs them aligned.
    const at::Tensor bytes =
        in_place ? transit_.narrow(0, 0, size).copy_(HostView(wire, size, at::kByte))
                 : Upload(wire, size);
    at::Tensor values = Front(loaded_, count, type);
    DecodeBlocks(format, bytes, 0, count / kBlock, kBlock, values);
    DecodeBlocks(format, bytes, count / kBlock, 1, count % kBlock, values);
    return values;
  }
  const at::ScalarType sent_as =
      format.encoding == Encoding::kBf16 ? at::kBFloat16 : ScalarTypeOf(format.dtype);
  const at::Tensor sent =
      in_place ? HostView(wire, count, sent_as) : Upload(wire, size).view(sent_as);
  return sent_as == type ? sent : Front(loaded_, count, type).copy_(sent);
}

void DeviceStream::Store(const at::Tensor& values, DataType dtype, std::byte* output) {
  const at::ScalarType type = ScalarTypeOf(dtype);
  const int64_t count = values.numel();
  if (!device_.has_own_memory()) {
    if (values.scalar_type() == type) {
      std::memcpy(output, values.data_ptr(), values.nbytes());
    } else {
      HostView(output, count, type).copy_(values);
    }
    return;
  }
  const at::Tensor typed =
      values.scalar_type() == type ? values : Front(transit_, count, type).copy_(values);
  const at::Tensor pinned = ClaimPinned(static_cast<int64_t>(typed.nbytes()));
  pinned.view(type).copy_(typed, /*non_blocking=*/true);
  stores_.push_back({pinned.data_ptr(), output, typed.nbytes()});
}

void DeviceStream::Flush() {
  if (device_.id().is_cuda()) stream_.synchronize();
  for (const PendingStore& store : stores_) std::memcpy(store.output, store.pinned, store.size);
  stores_.clear();
  pinned_used_ = 0;
}

at::Tensor DeviceStream::ClaimPinned(int64_t size) {
  if (pinned_used_ + size > pinned_.numel()) Flush();
  at::Tensor claimed = pinned_.narrow(0, pinned_used_, size);
  pinned_used_ += (size + kPinnedAlignment - 1) / kPinnedAlignment * kPinnedAlignment;
  return claimed;
}

at::Tensor DeviceStream::Upload(const std::byte* wire, int64_t size) {
  const at::Tensor pinned = ClaimPinned(size);
  std::memcpy(pinned.data_ptr(), wire, size);
  return transit_.narrow(0, 0, size).copy_(pinned, /*non_blocking=*/true);
}

}  // namespace gradwire::server
