// What a reply sends of a SharedBundle. A Download turns that into chunks.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "common/base/limits.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// Describes which tensors of a bundle to send, and how.
struct BundleView {
  bool IsExact(uint32_t tensor) const {
    return exact && std::ranges::binary_search(*exact, tensor);
  }

  std::shared_ptr<SharedBundle> bundle;
  std::shared_ptr<const Selection> selection;
  // True if other readers are expected with the same selection, so that the encoded chunks are
  // worth caching.
  bool cache_encoding = true;
  size_t chunk_bytes = kChunkBytes;
  // Tensors that are always sent unencoded; may be null. Views that share one `selection` object
  // must have the same `exact`, because they share cached chunks.
  std::shared_ptr<const Selection> exact;
  // True if the reader can also decode encoded float16 and bfloat16 tensors.
  bool encodes_16_bits = false;
  // The bundle whose memory `bundle` shares, or null. Withdrawing it also ends the download.
  std::shared_ptr<SharedBundle> source;
};

// Makes the view of a reply that no stored bundle has as it is, such as one with deltas in place of
// some tensors. It copies no tensor data.
class ViewBuilder {
 public:
  // Appends a tensor, which is never encoded if it is `exact`. Fails as Layout::Add does.
  absl::Status Add(TensorSpec spec, Buffer values, bool exact = false);
  // Appends the tensor at `index` in the bundle of `view`, as that view would send it.
  absl::Status AddFrom(const BundleView& view, uint32_t index);
  size_t size() const { return tensors_.size(); }

  // Returns a view of all the tensors, with BundleView::source set to `source`. Readers wait for
  // the caller to advance its bundle.
  BundleView BuildUnfinished(std::shared_ptr<SharedBundle> source) &&;
  // The same for tensors that have their values already.
  BundleView Build(std::shared_ptr<SharedBundle> source = nullptr) &&;

 private:
  std::shared_ptr<Layout> layout_ = std::make_shared<Layout>();
  std::vector<Buffer> tensors_;
  Selection exact_;
};

}  // namespace gradwire::server
