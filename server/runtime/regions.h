// Memory that the server can hand to clients on its host. A region is a sealed memfd: it needs no
// /dev/shm, nobody can resize it, and the kernel frees it when its last user has gone.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "common/base/unix_socket.h"
#include "common/tensor/buffer_pool.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

class Regions;

// Says who may map a region, and how.
struct RegionOwner {
  enum class Use : uint8_t {
    // A model's versions or a group's results. Whoever may download them may read the region.
    kPublished,
    // Copies of what one session downloads. Only that session may read the region.
    kDownloads,
    // One session's uploads. Only that session may map the region, and it may write to it.
    kUploads,
  };

  Use use;
  std::string name;

  bool operator==(const RegionOwner&) const = default;
};

// One block of a BufferPool, in a file that clients can map.
class Region final : public BufferPool::Block, public std::enable_shared_from_this<Region> {
 public:
  Region(std::shared_ptr<Regions> all, RegionOwner owner, uint64_t id, Descriptor file,
         std::span<std::byte> mapping);
  ~Region() override;

  std::byte* data() const override;
  bool reusable() const override { return !retired_; }

  const RegionOwner& owner() const { return owner_; }
  uint64_t id() const { return id_; }
  std::span<const std::byte> mapping() const { return mapping_; }
  // Sends the region's id and file to a client. Returns false if that is not possible now.
  bool SendTo(const Descriptor& socket);
  // Keeps the region from being used again once it is freed. A client that may still be reading it
  // then sees no other bytes, and one that may still be writing it harms nothing.
  void Retire() { retired_ = true; }

 private:
  friend class Regions;

  const std::shared_ptr<Regions> all_;
  const RegionOwner owner_;
  const uint64_t id_;
  const Descriptor file_;
  const std::span<std::byte> mapping_;
  std::atomic<bool> sent_ = false;
  std::atomic<bool> retired_ = false;
};

// All of a server's regions. Thread-safe.
class Regions : public std::enable_shared_from_this<Regions> {
 public:
  // A freed region's memory stays taken for as long as a client keeps it mapped. While such orphans
  // exceed `most_orphaned` bytes for more than a moment, no region is sent to any client.
  explicit Regions(uint64_t most_orphaned);

  // Returns a view of `pool` whose large blocks are regions of `owner`. They are private memory if
  // the server is short of file descriptors, or if no client could map them.
  BufferPool PoolFor(const BufferPool& pool, const RegionOwner& owner);
  // Returns the region that contains `address`, or null.
  std::shared_ptr<Region> Find(const void* address) const;
  // Retires the regions of `owner`, or all regions if it is null.
  void Retire(const RegionOwner* owner);

  // Registers a client, until the result is destroyed. `on_drop` gets the id of each region that is
  // freed after having been sent to any client. It is called under locks, and must take none but
  // its own.
  [[nodiscard]] std::shared_ptr<void> AddClient(std::function<void(uint64_t)> on_drop);

 private:
  friend class Region;

  struct Orphan {
    uint64_t bytes;
    Time since;
  };

  std::shared_ptr<Region> Map(const RegionOwner& owner, size_t size);
  void Remove(const Region& region);
  bool HasTooManyOrphans();

  const uint64_t most_orphaned_;
  const size_t most_regions_;
  // Ids start at random, so that a client never takes one server's region for its successor's.
  std::atomic<uint64_t> last_id_;
  mutable absl::Mutex mutex_;
  std::map<const std::byte*, Region*> by_address_ ABSL_GUARDED_BY(mutex_);
  std::list<std::function<void(uint64_t)>> clients_ ABSL_GUARDED_BY(mutex_);
  // An inotify instance, which reports when the kernel has freed an orphan.
  Descriptor watcher_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int, Orphan> orphans_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
