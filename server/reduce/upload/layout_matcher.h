// Checks the tensors of a step against those of its model, for Trainer.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/layout.h"

namespace gradwire::server {

// Matches the layouts of one model's uploads to the model's own. Workers send the same tensors at
// every step, so it keeps the last match for reuse. Thread-safe.
class LayoutMatcher {
 public:
  struct Match {
    std::shared_ptr<const Layout> sent;
    std::weak_ptr<const Layout> model;
    // The place in `model` of each tensor of `sent`, or Contribution::kNowhere for indices.
    std::vector<uint32_t> places;
    bool has_writes = false;
  };

  // Fails if a sent tensor is unknown, or does not fit the model's tensor.
  absl::StatusOr<std::shared_ptr<const Match>> Find(const std::shared_ptr<const Layout>& sent,
                                                    const std::shared_ptr<const Layout>& model);
  // Returns the layout of the last upload that matched, or null.
  std::shared_ptr<const Layout> last_sent() const;

 private:
  std::shared_ptr<const Match> last() const;

  mutable absl::Mutex mutex_;
  std::shared_ptr<const Match> last_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
