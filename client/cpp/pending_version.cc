#include "client/cpp/pending_version.h"

#include <algorithm>

#include "absl/container/btree_set.h"
#include "common/base/limits.h"
#include "common/tensor/delta_specs.h"

namespace gradwire::internal {
namespace {

// If a bundle has deltas, up to this many bytes of its whole tensors wait in the client's memory
// with them. A pull that fails then usually leaves the caller's tensors unchanged.
constexpr uint64_t kMostHeldBack = 16 * kMiB;

bool WritesDirectly(const Layout& sent) {
  uint64_t whole = 0;
  for (const Layout::Entry& entry : sent) whole += entry.is_sparse() ? 0 : entry.plain_bytes();
  return !sent.has_sparse() || whole > kMostHeldBack;
}

}  // namespace

absl::Status PendingVersion::Receive(Puller& puller, const Progress& progress,
                                     Destination* direct) {
  MergedProgress merged(progress, shards_.size());
  return puller.ForEach([&](uint32_t shard) { return ReceivePart(shard, puller, merged, direct); });
}

absl::Status PendingVersion::ReceivePart(uint32_t shard, Puller& puller, MergedProgress& progress,
                                         Destination* direct) {
  Part& part = parts_[shard];
  const BufferPool& pool = shards_[shard].pool();
  const auto choose = [&](const Layout& sent) -> absl::StatusOr<Targets> {
    if (!sent.has_sparse()) ++whole_parts_;
    GW_ASSIGN_OR_RETURN(part.whole, WholeLayout(shards_, sent));
    const bool is_direct = direct != nullptr && WritesDirectly(sent);
    Targets targets{sent, Destination::Places(sent.size())};
    if (is_direct) {
      GW_ASSIGN_OR_RETURN(const Layout dense, DenseLayout(sent));
      GW_ASSIGN_OR_RETURN(targets.bytes, PlacesIn(*direct, part.whole, dense));
    }
    part.staged.resize(sent.size());
    for (size_t i = 0; i < sent.size(); ++i) {
      if (sent[i].is_alias() || (is_direct && !sent[i].is_sparse())) continue;
      part.staged[i] = pool.Allocate(sent[i].plain_bytes());
      targets.bytes[i] = {part.staged[i].get(), sent[i].plain_bytes()};
    }
    return targets;
  };
  // The shard's bundle is received just as it is sent, as if from a single server.
  Overwrite unused(std::nullopt);
  Destination staging(choose, unused);
  Incoming incoming(staging, {shard, 1}, &progress);
  GW_RETURN_IF_ERROR(puller.ReadTensors(shard, incoming));
  std::vector<const std::byte*> received(part.staged.size());
  std::ranges::transform(part.staged, received.begin(), &Buffer::get);
  GW_ASSIGN_OR_RETURN(part.patch, Patch::Of(incoming.whole(), received));
  return absl::OkStatus();
}

absl::StatusOr<Destination::Places> PendingVersion::PlacesIn(Destination& destination,
                                                             const Layout& whole,
                                                             const Layout& sent) const {
  GW_ASSIGN_OR_RETURN(Destination::Places places, destination.Place(whole, model_.version.number));
  for (size_t i = 0; shards_.several() && i < sent.size(); ++i) {
    const TensorSpec& spec = sent[i].spec;
    const size_t size = SizeOf(spec.dtype);
    if (spec.part)
      places[i] = places[i].subspan(spec.part->first_element * size, sent[i].elements * size);
  }
  return places;
}

absl::StatusOr<std::vector<std::string>> PendingVersion::ApplyTo(Destination& destination) const {
  absl::btree_set<std::string> missed;
  for (const Part& part : parts_) {
    const Layout& dense = part.patch.layout();
    GW_ASSIGN_OR_RETURN(const Destination::Places places, PlacesIn(destination, part.whole, dense));
    std::vector<std::byte*> tensors(places.size());
    std::ranges::transform(places, tensors.begin(), &std::span<std::byte>::data);
    const std::vector<uint32_t> mismatched = part.patch.Apply(0, tensors);
    for (size_t i = 0; i < dense.size(); ++i) {
      const uint32_t owner = dense[i].owner;
      if (std::ranges::binary_search(mismatched, owner)) {
        missed.insert(dense[i].spec.name);
      } else if (tensors[i] != tensors[owner]) {
        // Tensors that are tied on the server may have separate memory here.
        std::ranges::copy(places[owner], tensors[i]);
      }
    }
  }
  return std::vector(missed.begin(), missed.end());
}

}  // namespace gradwire::internal
