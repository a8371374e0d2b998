#include "client/cpp/writes.h"

#include <algorithm>
#include <cstring>

#include "client/cpp/outgoing.h"
#include "common/base/names.h"
#include "common/codec/checksum.h"

namespace gradwire::internal {

TensorView Written::ForStep(TensorSpec spec) const {
  spec.name.insert(0, kValuePrefix);
  spec.is_buffer = true;
  return {std::move(spec), masked.empty() ? values : masked};
}

void WatchedTensor::NoteCurrent(DataType dtype, std::span<const std::byte> bytes, bool masks,
                                std::optional<uint64_t> known) {
  if (!watched) return;
  checksum = known ? *known : TensorChecksum(dtype, bytes);
  if (masks && usual && IsFloatOrComplex(dtype)) copy.assign(bytes.begin(), bytes.end());
}

bool WatchedTensor::HasChanged(DataType dtype, std::span<const std::byte> bytes) const {
  return watched && TensorChecksum(dtype, bytes) != checksum;
}

Written WatchedTensor::Capture(uint32_t tensor, DataType dtype,
                               std::span<const std::byte> bytes) const {
  Written written{tensor, {bytes.begin(), bytes.end()}, copy};
  const size_t size = SizeOf(dtype);
  for (size_t at = 0; at < written.masked.size(); at += size) {
    std::byte* element = &written.masked[at];
    if (std::memcmp(element, &bytes[at], size) == 0) {
      // A value with all bits set is a NaN in every float type.
      std::memset(element, 0xFF, size);
    } else {
      std::memcpy(element, &bytes[at], size);
    }
  }
  return written;
}

Writes::Writes(const Targets& weights, bool masks) : weights_(weights), masks_(masks) {
  for (const Layout::Entry& entry : weights.layout) {
    tensors_.push_back({.watched = !IsSentWithGradients(entry.spec) && entry.plain_bytes() > 0});
  }
  std::vector<std::span<std::byte>> owned;
  for (size_t i = 0; i < weights.layout.size(); ++i) {
    if (weights.layout[i].plain_bytes() > 0) owned.push_back(weights.bytes[i]);
  }
  std::ranges::sort(owned, {}, &std::span<std::byte>::data);
  const auto overlap = [](auto a, auto b) { return a.data() + a.size() > b.data(); };
  have_own_memory_ = std::ranges::adjacent_find(owned, overlap) == owned.end();
}

void Writes::NoteCurrent(uint32_t tensor, std::optional<uint64_t> received) {
  tensors_[tensor].NoteCurrent(weights_.layout[tensor].spec.dtype, weights_.bytes[tensor], masks_,
                               have_own_memory_ ? received : std::nullopt);
}

void Writes::NoteAllCurrent() {
  for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) NoteCurrent(tensor);
}

std::vector<Written> Writes::Find() const {
  std::vector<Written> found;
  for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    const DataType dtype = weights_.layout[tensor].spec.dtype;
    if (tensors_[tensor].HasChanged(dtype, weights_.bytes[tensor]))
      found.push_back(tensors_[tensor].Capture(tensor, dtype, weights_.bytes[tensor]));
  }
  return found;
}

bool Writes::LookLoaded(const std::vector<Written>& written) const {
  return std::ssize(written) == std::ranges::count(tensors_, true, &WatchedTensor::watched) &&
         std::ranges::none_of(tensors_, &WatchedTensor::usual);
}

}  // namespace gradwire::internal
