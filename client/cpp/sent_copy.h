// The host copy from which both clients make the deltas of a push.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/layout.h"

namespace gradwire::internal {

// The tensors that a client last pushed to one model on one server. The server may hold others by
// now, and then refuses the deltas by their checksums. Thread-safe.
class SentCopy {
 public:
  // How to send one tensor: as `delta` if that is set, and otherwise whole.
  struct Update {
    std::optional<std::string> delta;
    // The tensor's values, if they were all copied. Valid until the next call.
    std::span<const std::byte> copy;
  };

  // Takes the new values of the tensors of `layout` from index `first` on, and skips the null ones.
  // With `copies_all`, every Update has a `copy`, for a caller that cannot keep the values.
  std::vector<Update> Advance(const Layout& layout, size_t first,
                              std::span<const std::byte* const> tensors, bool copies_all = false);
  // Frees the copies of the tensors that `layout` lacks.
  void KeepOnly(const Layout& layout);

 private:
  // Copying is wasted on a tensor that always changes too much for a delta. After two such pushes
  // in a row, only the samples that FewDiffer reads are copied, until few of them differ again.
  enum class State : uint8_t { kEmpty, kComplete, kCompleteAfterNoDelta, kSamples };

  struct Copy {
    TensorSpec spec;
    Buffer bytes;
    State state = State::kEmpty;
  };

  static Update AdvanceOne(Copy& copy, std::span<const std::byte> values, bool copies_all);

  absl::Mutex mutex_;
  absl::node_hash_map<std::string, Copy> copies_ ABSL_GUARDED_BY(mutex_);
};

// A client's copies, by the name of the model on its server. Thread-safe.
class SentCopies {
 public:
  std::shared_ptr<SentCopy> Of(const std::string& model);
  void Drop(const std::string& model);

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<SentCopy>> copies_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::internal
