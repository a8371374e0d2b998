#include "common/tensor/bundle_reader.h"

#include <algorithm>
#include <cstring>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/codec.h"
#include "gradwire/error.h"

namespace gradwire {

BundleReader::BundleReader(const Layout& layout, Sink sink)
    : layout_(layout), sink_(std::move(sink)) {
  SkipFinishedTensors();
}

absl::Status BundleReader::Consume(const absl::Cord& bytes) {
  received_ += bytes.size();
  if (received_ > layout_.wire_bytes()) {
    return Error(Reason::kInvalidTensor, "the specs declare ", layout_.wire_bytes(), " bytes but ",
                 received_, " or more were sent: check each tensor's type, shape and encoding");
  }
  for (const std::string_view piece : bytes.Chunks()) GW_RETURN_IF_ERROR(ConsumePiece(piece));
  return absl::OkStatus();
}

absl::Status BundleReader::Finish() const {
  if (received_ == layout_.wire_bytes()) return absl::OkStatus();
  return Error(Reason::kIncompleteUpload, "the specs declare ", layout_.wire_bytes(),
               " bytes but only ", received_, " came before `last`; the first tensor cut short is ",
               Quoted(layout_[next_.tensor].spec.name));
}

absl::Status BundleReader::ConsumePiece(std::string_view piece) {
  while (!piece.empty()) {
    const Layout::Entry& entry = layout_[next_.tensor];
    const Format format = entry.format();
    const uint64_t left = entry.elements - next_.element;
    const uint64_t whole = piece.size() >= format.Bytes(left)
                               ? left
                               : piece.size() / format.unit_bytes() * format.unit_elements();
    if (straddler_size_ == 0 && whole > 0) {
      GW_RETURN_IF_ERROR(Emit(piece.data(), whole));
      piece.remove_prefix(format.Bytes(whole));
      continue;
    }
    const uint64_t unit = std::min(left, format.unit_elements());
    const size_t taken = std::min<size_t>(piece.size(), format.Bytes(unit) - straddler_size_);
    std::memcpy(straddler_.data() + straddler_size_, piece.data(), taken);
    straddler_size_ += taken;
    piece.remove_prefix(taken);
    if (straddler_size_ == format.Bytes(unit)) {
      straddler_size_ = 0;
      GW_RETURN_IF_ERROR(Emit(straddler_.data(), unit));
    }
  }
  return absl::OkStatus();
}

absl::Status BundleReader::Emit(const void* wire, uint64_t elements) {
  GW_RETURN_IF_ERROR(
      sink_({next_.tensor, next_.element, elements, static_cast<const std::byte*>(wire)}));
  next_.element += elements;
  SkipFinishedTensors();
  return absl::OkStatus();
}

void BundleReader::SkipFinishedTensors() {
  while (next_.tensor < layout_.size() && next_.element == layout_[next_.tensor].own_elements()) {
    next_ = {next_.tensor + 1, 0};
  }
}

absl::Status DecodeRun(const Layout& layout, const Run& run, std::byte* tensor,
                       std::optional<OnValues> on_values) {
  const Layout::Entry& entry = layout[run.tensor];
  const Format format = entry.format();
  const size_t size = SizeOf(format.dtype);
  std::byte* place = tensor + run.first_element * size;
  const Store store = StoreFor(layout.plain_bytes());
  if (entry.encoding == Encoding::kNone && !on_values) {
    Copy(run.wire, format.Bytes(run.elements), place, store);
    return absl::OkStatus();
  }
  // Decode in batches that fit the L1 cache.
  alignas(64) std::array<std::byte, 16 * kKiB> decoded;
  const uint64_t batch = decoded.size() / size;
  for (uint64_t done = 0; done < run.elements; done += batch) {
    const uint64_t count = std::min(batch, run.elements - done);
    const std::byte* wire = run.wire + format.Bytes(done);
    const bool is_encoded = entry.encoding != Encoding::kNone;
    if (is_encoded && !Decode(format, wire, count, decoded.data())) {
      return Error(
          Reason::kNotEncodable, "tensor ", Quoted(entry.spec.name),
          " has a block whose scale puts its values beyond the type's range: check the scale");
    }
    const std::span values(is_encoded ? decoded.data() : wire, count * size);
    if (on_values) (*on_values)(values);
    Copy(values.data(), values.size(), place + done * size, store);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
