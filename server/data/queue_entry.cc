#include "server/data/queue_entry.h"

#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "common/base/epochs.h"
#include "common/base/names.h"

namespace gradwire::server {
namespace {

// The memory that is charged for the bookkeeping of an item, and of each of its metadata entries.
constexpr uint64_t kBytesPerItem = 1024;
constexpr uint64_t kBytesPerMetadataEntry = 128;

constexpr uint64_t RoundUp(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

uint64_t Aligned(uint64_t size) { return RoundUp(size, sizeof(double)); }

// Returns the size of the block that holds an item's tensors. It is rounded up by at most a
// sixteenth, so that items of similar sizes can reuse each other's pooled blocks.
uint64_t BlockBytes(const Layout& layout) {
  uint64_t size = 0;
  for (const Layout::Entry& entry : layout) size += Aligned(entry.plain_bytes());
  return RoundUp(size, std::max<uint64_t>(std::bit_floor(size) / 16, 1));
}

// Returns one bundle with the tensors of all `parts`. Of two with the same name, the later is kept.
Bundle Merged(std::span<const Bundle* const> parts) {
  absl::flat_hash_map<std::string_view, const Bundle*> source;
  for (const Bundle* part : parts)
    for (const Layout::Entry& entry : *part->layout) source[entry.spec.name] = part;
  const auto layout = std::make_shared<Layout>();
  Bundle merged{layout};
  for (const Bundle* part : parts) {
    for (const Layout::Entry& entry : *part->layout) {
      if (source.at(entry.spec.name) != part) continue;
      TensorSpec spec = entry.spec;
      // An alias keeps its values when the tensor that it names is replaced.
      if (entry.is_alias() && source.at(spec.alias_of) != part) spec.alias_of.clear();
      // Each spec has been valid in its own part, and the names are now distinct.
      layout->Add(std::move(spec)).IgnoreError();
      merged.tensors.push_back(part->tensors[entry.owner]);
    }
  }
  return merged;
}

}  // namespace

ItemSize SizeOfItem(const Layout& layout, const ItemInfo& item) {
  const uint64_t labels = SizeOf(item.metadata) + item.metadata.size() * kBytesPerMetadataEntry +
                          (item.produced_by ? item.produced_by->epoch.size() : 0) +
                          item.group.size();
  return {layout.plain_bytes(), BlockBytes(layout) + layout.footprint() + kBytesPerItem + labels};
}

Bundle AllocateFields(std::shared_ptr<const Layout> layout, const BufferPool& pool) {
  const Buffer block = pool.Allocate(BlockBytes(*layout));
  Bundle bundle{std::move(layout)};
  std::byte* next = block.get();
  for (const Layout::Entry& entry : *bundle.layout) {
    bundle.tensors.emplace_back(block, next);
    next += Aligned(entry.plain_bytes());
  }
  return bundle;
}

void QueueItem::AddFields(std::span<const Bundle> additions) {
  if (additions.empty()) return;
  std::vector<const Bundle*> parts = {&bundle->contents()};
  for (const Bundle& addition : additions) {
    parts.push_back(&addition);
    size += SizeOfItem(*addition.layout);
    addition_bytes.push_back(addition.layout->plain_bytes());
  }
  bundle = SharedBundle::Finished(Merged(parts));
}

bool QueueEntry::Has(std::span<const std::string> fields) const {
  return std::ranges::all_of(items, [&](const QueueItem& item) {
    const Layout& layout = item.bundle->layout();
    return std::ranges::all_of(
        fields, [&](const std::string& name) { return layout.Find(name).has_value(); });
  });
}

bool QueueEntry::IsStale(const Version& oldest) const {
  return std::ranges::any_of(items, [&](const QueueItem& item) {
    const std::optional<Version>& version = item.info.produced_by;
    return version && (version->number < oldest.number || IsUndoneIn(oldest.epoch, *version));
  });
}

}  // namespace gradwire::server
