// Cuts a SharedBundle into encoded chunks for one reader, following the bundle's writer if it is
// still being filled. The RPC layer's Sender puts the chunks on the wire.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "server/runtime/bundle_view.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// One reader's progress through a BundleView.
class Download {
 public:
  struct Chunk {
    absl::Cord data;
    bool last = false;
  };

  // `waker` is called whenever the result of Next() or status() may have changed.
  Download(BundleView view, Encoding encoding, MemoryBudget& memory, Waker waker);

  size_t tensor_count() const { return view_.selection->size(); }
  // Returns the spec to send for the selected tensor at `index`. If an alias is selected without
  // the tensor that owns its bytes, the first such alias is sent as an ordinary tensor instead.
  // The reference is valid until the next call.
  const TensorSpec& Spec(size_t index);
  // Returns the wire encoding of the selected tensor at `index`.
  Encoding EncodingOf(size_t index) const;

  // Returns the next chunk, or nullopt if the writer has not filled that far yet. The last chunk is
  // returned only when the whole bundle is final.
  absl::StatusOr<std::optional<Chunk>> Next();
  // Returns an error if the bundle has been withdrawn.
  absl::Status status() const;
  const BundleView& view() const { return view_; }

 private:
  BundleView view_;
  const Encoding encoding_;
  // For each selected tensor, the layout index of the selected tensor that carries its bytes.
  std::vector<uint32_t> carriers_;
  // The last result of Spec that differed from the layout's own.
  TensorSpec changed_spec_;
  std::shared_ptr<ChunkSource> source_;
  size_t next_chunk_ = 0;
  Signal::Subscription source_subscription_;
  Signal::Subscription subscription_;
};

}  // namespace gradwire::server
