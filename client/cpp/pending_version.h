// Holds a downloaded version whose deltas have yet to be applied.
#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "client/cpp/destination.h"
#include "client/cpp/patch.h"
#include "client/cpp/puller.h"

namespace gradwire::internal {

// One version of a model, as deltas and whole tensors in the client's own memory.
class PendingVersion {
 public:
  PendingVersion(const Shards& shards, ModelInfo model)
      : shards_(shards), model_(std::move(model)), parts_(shards.size()) {}

  const ModelInfo& model() const { return model_; }
  // True once the specs have shown that the version has no deltas. Any thread may call it.
  bool is_whole() const { return whole_parts_ == parts_.size(); }

  // Downloads and checks the tensors that `puller` has agreed on. If `direct` is not null, whole
  // tensors may go straight into it.
  absl::Status Receive(Puller& puller, const Progress& progress, Destination* direct);
  // Writes the version. Returns the names of the tensors that it could not write, because they did
  // not hold what their deltas start from.
  absl::StatusOr<std::vector<std::string>> ApplyTo(Destination& destination) const;

 private:
  // What one shard has sent.
  struct Part {
    // The whole tensors, of which this shard has sent its parts.
    Layout whole;
    std::vector<Buffer> staged;
    Patch patch;
  };

  absl::Status ReceivePart(uint32_t shard, Puller& puller, MergedProgress& progress,
                           Destination* direct);
  // Returns the memory in `destination` of each tensor of `sent`, which is one shard's.
  absl::StatusOr<Destination::Places> PlacesIn(Destination& destination, const Layout& whole,
                                               const Layout& sent) const;

  const Shards& shards_;
  const ModelInfo model_;
  std::vector<Part> parts_;
  std::atomic<size_t> whole_parts_ = 0;
};

}  // namespace gradwire::internal
