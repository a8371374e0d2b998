// Connects the call that transfers a large bundle with the Transport.Stripe calls that carry its
// chunks on other connections.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "common/wire/transport.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

// The stripes of one bundle. Each has a slot for the data of one chunk, which one side fills and
// the other empties. Stripes are numbered from 1 to kMaxStripes. Thread-safe.
class StripeSet {
 public:
  enum class Direction : uint8_t { kUpload, kDownload };
  enum class State : uint8_t { kAbsent, kOpen, kClosed };

  struct Slot {
    State state = State::kAbsent;
    std::optional<absl::Cord> data;
  };
  using Slots = std::array<Slot, wire::kMaxStripes + 1>;

  explicit StripeSet(Direction direction) : direction_(direction) {}

  Direction direction() const { return direction_; }
  // Raised by every change.
  Signal& changed() { return changed_; }

  // Returns false if the stripe has been opened before.
  bool Open(uint32_t stripe);
  void Close(uint32_t stripe);
  void Fill(uint32_t stripe, absl::Cord data);
  void Empty(uint32_t stripe);
  Slot slot(uint32_t stripe) const;
  Slots slots() const;

  // Says that the bundle's own call needs the stripes no more.
  void End();
  bool ended() const;

 private:
  const Direction direction_;
  Signal changed_;
  mutable absl::Mutex mutex_;
  Slots slots_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
};

// The bundles that stripes may join, by their secret keys. Thread-safe.
class StripeSets {
 public:
  // More stripes than `most_stripes` would find no idle core.
  explicit StripeSets(size_t most_stripes) : free_stripes_(most_stripes) {}

  // Returns a set for the bundle's own call, which ends when the result is destroyed.
  std::shared_ptr<StripeSet> Add(const std::string& key, StripeSet::Direction direction);
  // Returns null if there is none.
  std::shared_ptr<StripeSet> Find(const std::string& key) const;
  Signal& added() { return added_; }
  // Counts one stripe until the result is destroyed. Returns null if there are too many.
  std::shared_ptr<void> TryCountStripe();

 private:
  Signal added_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<StripeSet>> by_key_ ABSL_GUARDED_BY(mutex_);
  size_t free_stripes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
