// Tensors in the server's memory that can be read while they are still being written. Model
// versions, all-reduce results and queue items are SharedBundles, which a Download reads.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/layout.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// A layout and one buffer for each of its tensors. An alias (a second name for another tensor) has
// a null buffer.
struct Bundle {
  std::shared_ptr<const Layout> layout;
  std::vector<Buffer> tensors;
};

// Indices into a layout, in ascending order.
using Selection = std::vector<uint32_t>;

std::shared_ptr<const Selection> SelectAll(const Layout& layout);

class ChunkSource;

// A bundle that one writer fills once, from front to back. Any number of readers may read the part
// that has been filled. Thread-safe.
class SharedBundle {
 public:
  explicit SharedBundle(Bundle bundle) : bundle_(std::move(bundle)) {}
  // Shares a bundle that has been filled already.
  static std::shared_ptr<SharedBundle> Finished(Bundle bundle);

  const Bundle& contents() const { return bundle_; }
  const Layout& layout() const { return *bundle_.layout; }
  Position end() const { return {layout().size(), 0}; }

  // Declares that everything before `filled` is final.
  void Advance(Position filled);
  // Tells readers that the whole bundle is valid.
  void Finish() { Advance(end()); }
  // Makes every current and future download fail with `why`.
  void Withdraw(absl::Status why);

  // Returns whether everything before `position` is final. If it is not, changed() is raised once
  // it is. Fails if the bundle has been withdrawn.
  absl::StatusOr<bool> Reached(Position position);
  // Returns the error that was passed to Withdraw, or OK.
  absl::Status status() const;
  Signal& changed() { return changed_; }

  // The key of the cache of encoded chunks: a selection, its encoding, and whether 16-bit tensors
  // are encoded too.
  using Form = std::tuple<std::shared_ptr<const Selection>, Encoding, bool>;
  // Returns the cached chunks that readers of `form` share, calling `make` if there are none. If
  // memory is short, `make` may return null, and then so does this method.
  std::shared_ptr<ChunkSource> SharedEncoding(
      const Form& form, absl::FunctionRef<std::shared_ptr<ChunkSource>()> make);
  // Empties the cache to free memory. Downloads in progress keep the chunks that they are using.
  void DropEncodings();

 private:
  using Encodings = std::map<Form, std::shared_ptr<ChunkSource>>;

  const Bundle bundle_;
  Signal changed_;
  mutable absl::Mutex mutex_;
  Position filled_ ABSL_GUARDED_BY(mutex_);
  // The earliest position that a reader is waiting for. The writer advances in slices that are much
  // smaller than chunks, so waking readers on every Advance would be wasteful.
  std::optional<Position> wanted_ ABSL_GUARDED_BY(mutex_);
  bool complete_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Encodings encodings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
