#include "client/cpp/writes.h"

#include <algorithm>
#include <cstring>

#include "client/cpp/outgoing.h"
#include "common/base/names.h"
#include "common/codec/checksum.h"

namespace gradwire::internal {

TensorView Writes::Written::ForStep(const Layout& layout) const {
  TensorSpec spec = layout[tensor].spec;
  spec.name.insert(0, kValuePrefix);
  spec.is_buffer = true;
  return {std::move(spec), masked.empty() ? values : masked};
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
  Watched& known = tensors_[tensor];
  if (!known.watched) return;
  const std::span<const std::byte> bytes = weights_.bytes[tensor];
  known.checksum = received && have_own_memory_ ? *received : ChecksumNow(tensor);
  if (masks_ && known.usual && IsFloatOrComplex(weights_.layout[tensor].spec.dtype))
    known.copy.assign(bytes.begin(), bytes.end());
}

void Writes::NoteAllCurrent() {
  for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) NoteCurrent(tensor);
}

std::vector<Writes::Written> Writes::Find() const {
  std::vector<Written> found;
  for (uint32_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    const Watched& known = tensors_[tensor];
    const std::span<const std::byte> bytes = weights_.bytes[tensor];
    if (!known.watched || ChecksumNow(tensor) == known.checksum) continue;
    Written& written =
        found.emplace_back(tensor, std::vector(bytes.begin(), bytes.end()), known.copy);
    const size_t size = SizeOf(weights_.layout[tensor].spec.dtype);
    for (size_t at = 0; at < written.masked.size(); at += size) {
      std::byte* element = &written.masked[at];
      if (std::memcmp(element, &bytes[at], size) == 0) {
        // A value with all bits set is a NaN in every float type.
        std::memset(element, 0xFF, size);
      } else {
        std::memcpy(element, &bytes[at], size);
      }
    }
  }
  return found;
}

uint64_t Writes::ChecksumNow(uint32_t tensor) const {
  return TensorChecksum(weights_.layout[tensor].spec.dtype, weights_.bytes[tensor]);
}

bool Writes::LookLoaded(const std::vector<Written>& written) const {
  return std::ssize(written) == std::ranges::count(tensors_, true, &Watched::watched) &&
         std::ranges::none_of(tensors_, &Watched::usual);
}

}  // namespace gradwire::internal
