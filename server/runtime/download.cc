#include "server/runtime/download.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "common/base/status_macros.h"
#include "common/tensor/bundle_writer.h"

namespace gradwire::server {

// Produces a view's chunks on demand. If given a reservation, it caches the chunks, so that the
// first reader to reach a chunk encodes it for all readers.
class ChunkSource {
 public:
  ChunkSource(std::vector<OutgoingTensor> tensors, std::vector<uint32_t> owners,
              const BufferPool& pool, size_t chunk_bytes, std::optional<Reservation> kept)
      : owners_(std::move(owners)),
        kept_(std::move(kept)),
        writer_(std::move(tensors), pool, chunk_bytes) {}

  absl::StatusOr<std::optional<Download::Chunk>> Get(size_t index, SharedBundle& bundle) {
    absl::MutexLock lock(mutex_);
    if (index >= made_ && !writer_.done()) {
      const Position end = writer_.NextEnd();
      // If the tensors are not sent in layout order, which can happen when an alias is sent in
      // place of its owner, wait for the whole bundle.
      GW_ASSIGN_OR_RETURN(
          const bool ready,
          bundle.Reached(in_order_ ? Position{owners_[end.tensor], end.element} : bundle.end()));
      if (!ready) return std::nullopt;
      GW_ASSIGN_OR_RETURN(absl::Cord data, writer_.Next());
      if (!kept_) chunks_.clear();
      chunks_.push_back(std::move(data));
      ++made_;
    }
    const bool last = writer_.done() && index + 1 >= made_;
    GW_ASSIGN_OR_RETURN(const bool ready, bundle.Reached(last ? bundle.end() : Position{}));
    if (!ready) return std::nullopt;
    if (made_ == 0) return Download::Chunk{{}, true};
    return Download::Chunk{kept_ ? chunks_[index] : std::exchange(chunks_.back(), {}), last};
  }

 private:
  // For each outgoing tensor, the layout index of the tensor that owns its bytes.
  const std::vector<uint32_t> owners_;
  const bool in_order_ = std::ranges::is_sorted(owners_);
  const std::optional<Reservation> kept_;
  absl::Mutex mutex_;
  BundleWriter writer_ ABSL_GUARDED_BY(mutex_);
  std::vector<absl::Cord> chunks_ ABSL_GUARDED_BY(mutex_);
  size_t made_ ABSL_GUARDED_BY(mutex_) = 0;
};

namespace {

std::vector<uint32_t> FindCarriers(const Layout& layout, const Selection& selection) {
  std::vector<uint32_t> carriers;
  carriers.reserve(selection.size());
  absl::flat_hash_map<uint32_t, uint32_t> stand_ins;
  for (const uint32_t index : selection) {
    const uint32_t owner = layout[index].owner;
    const bool selected = owner == index || std::ranges::binary_search(selection, owner);
    carriers.push_back(selected ? owner : stand_ins.try_emplace(owner, index).first->second);
  }
  return carriers;
}

}  // namespace

Download::Download(BundleView view, Encoding encoding, MemoryBudget& memory, Waker waker)
    : view_(std::move(view)),
      encoding_(encoding),
      carriers_(FindCarriers(view_.bundle->layout(), *view_.selection)),
      source_subscription_(view_.source ? view_.source->changed().Subscribe(waker)
                                        : Signal::Subscription()),
      subscription_(view_.bundle->changed().Subscribe(std::move(waker))) {
  const auto make = [&](bool keep) -> std::shared_ptr<ChunkSource> {
    const Bundle& bundle = view_.bundle->contents();
    std::vector<OutgoingTensor> tensors;
    std::vector<uint32_t> owners;
    tensors.reserve(tensor_count());
    uint64_t bytes = 0;
    for (size_t i = 0; i < tensor_count(); ++i) {
      if (carriers_[i] != (*view_.selection)[i]) continue;
      const Layout::Entry& entry = (*bundle.layout)[carriers_[i]];
      const Format format{entry.spec.dtype, EncodingOf(i)};
      tensors.push_back({entry.spec.name, format, entry.elements, bundle.tensors[entry.owner]});
      owners.push_back(entry.owner);
      bytes += format.Bytes(entry.elements);
    }
    std::optional<Reservation> kept = keep ? memory.general().TryReserve(bytes) : std::nullopt;
    if (keep && !kept) return nullptr;
    return std::make_shared<ChunkSource>(std::move(tensors), std::move(owners), memory.pool(),
                                         view_.chunk_bytes, std::move(kept));
  };
  if (encoding != Encoding::kNone && view_.cache_encoding) {
    source_ = view_.bundle->SharedEncoding({view_.selection, encoding, view_.encodes_16_bits},
                                           [&] { return make(true); });
  }
  if (!source_) source_ = make(false);
}

const TensorSpec& Download::Spec(size_t index) {
  const Layout& layout = view_.bundle->layout();
  const uint32_t selected = (*view_.selection)[index];
  if (carriers_[index] == layout[selected].owner) return layout[selected].spec;
  changed_spec_ = layout[selected].spec;
  changed_spec_.alias_of = carriers_[index] == selected ? "" : layout[carriers_[index]].spec.name;
  return changed_spec_;
}

Encoding Download::EncodingOf(size_t index) const {
  const uint32_t tensor = (*view_.selection)[index];
  if (view_.IsExact(tensor)) return Encoding::kNone;
  const TensorSpec& spec = view_.bundle->layout()[tensor].spec;
  if (SizeOf(spec.dtype) == 2 && !view_.encodes_16_bits) return Encoding::kNone;
  return EncodingFor(spec, encoding_);
}

absl::Status Download::status() const {
  if (view_.source) GW_RETURN_IF_ERROR(view_.source->status());
  return view_.bundle->status();
}

absl::StatusOr<std::optional<Download::Chunk>> Download::Next() {
  if (view_.source) GW_RETURN_IF_ERROR(view_.source->status());
  GW_ASSIGN_OR_RETURN(std::optional<Chunk> chunk, source_->Get(next_chunk_, *view_.bundle));
  if (chunk) ++next_chunk_;
  return chunk;
}

}  // namespace gradwire::server
