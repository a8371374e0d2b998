#include "server/runtime/regions.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/str_cat.h"

namespace gradwire::server {
namespace {

using Use = RegionOwner::Use;

// A healthy client unmaps a freed region well within this time.
constexpr std::chrono::milliseconds kTimeToUnmap{500};

// Each region takes a descriptor and a mapping. Half of the descriptors are left for connections
// and files, and most of the 65,530 mappings that Linux allows by default.
size_t MostRegions() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<size_t>(limit.rlim_cur / 2, 16384);
}

// The protocol puts an upload at the start of its region.
size_t OffsetFor(Use use) { return use == Use::kUploads ? 0 : BufferPool::kPageOffset; }

}  // namespace

Region::Region(std::shared_ptr<Regions> all, RegionOwner owner, uint64_t id, Descriptor file,
               std::span<std::byte> mapping)
    : all_(std::move(all)),
      owner_(std::move(owner)),
      id_(id),
      file_(std::move(file)),
      mapping_(mapping) {}

Region::~Region() {
  all_->Remove(*this);
  munmap(mapping_.data(), mapping_.size());
}

std::byte* Region::data() const { return mapping_.data() + OffsetFor(owner_.use); }

bool Region::SendTo(const Descriptor& socket) {
  if (all_->HasTooManyOrphans()) return false;
  sent_ = true;
  return SendPacket(socket, {reinterpret_cast<const char*>(&id_), sizeof(id_)}, file_.get());
}

Regions::Regions(uint64_t most_orphaned)
    : most_orphaned_(most_orphaned),
      most_regions_(MostRegions()),
      last_id_(absl::Uniform<uint64_t>(absl::BitGen()) / 2) {}

BufferPool Regions::PoolFor(const BufferPool& pool, const RegionOwner& owner) {
  absl::MutexLock lock(mutex_);
  // Private memory is cheaper to fault in, so a server with no local client keeps to it.
  if (clients_.empty()) return pool;
  return pool.For(
      absl::StrCat(owner.use, owner.name),
      [self = shared_from_this(), owner](size_t size) { return self->Map(owner, size); });
}

std::shared_ptr<Region> Regions::Find(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  absl::MutexLock lock(mutex_);
  const auto after = by_address_.upper_bound(byte);
  if (after == by_address_.begin()) return nullptr;
  Region& region = *std::prev(after)->second;
  return byte < std::to_address(region.mapping().end()) ? region.weak_from_this().lock() : nullptr;
}

void Regions::Retire(const RegionOwner* owner) {
  absl::MutexLock lock(mutex_);
  for (const auto& [address, region] : by_address_) {
    if (owner == nullptr || region->owner() == *owner) region->Retire();
  }
}

std::shared_ptr<void> Regions::AddClient(std::function<void(uint64_t)> on_drop) {
  absl::MutexLock lock(mutex_);
  const auto place = clients_.insert(clients_.end(), std::move(on_drop));
  return {&*place, [self = shared_from_this(), place](void* /*client*/) {
            absl::MutexLock erasing(self->mutex_);
            self->clients_.erase(place);
          }};
}

std::shared_ptr<Region> Regions::Map(const RegionOwner& owner, size_t size) {
  // A model with many tensors must leave room for the regions through which the rest are copied.
  const size_t most = owner.use == Use::kPublished ? most_regions_ / 4 * 3 : most_regions_;
  if (absl::MutexLock lock(mutex_); by_address_.size() >= most) return nullptr;
  size += OffsetFor(owner.use);
  Descriptor file(memfd_create("gradwire", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) return nullptr;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return nullptr;
  auto region = std::make_shared<Region>(shared_from_this(), owner, ++last_id_, std::move(file),
                                         std::span(static_cast<std::byte*>(start), size));
  // A file that shrank would end the server with SIGBUS. F_SEAL_FUTURE_WRITE leaves the mapping
  // above as the only way to write, whatever a client's privileges are.
  const int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL |
                    (owner.use == Use::kUploads ? 0 : F_SEAL_FUTURE_WRITE);
  if (fcntl(region->file_.get(), F_ADD_SEALS, seals) != 0) return nullptr;
  absl::MutexLock lock(mutex_);
  by_address_[region->mapping().data()] = region.get();
  return region;
}

void Regions::Remove(const Region& region) {
  absl::MutexLock lock(mutex_);
  by_address_.erase(region.mapping().data());
  if (!region.sent_) return;
  for (const auto& on_drop : clients_) on_drop(region.id());
  if (!watcher_) watcher_ = Descriptor(inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
  const std::string path = absl::StrCat("/proc/self/fd/", region.file_.get());
  if (const int watch = inotify_add_watch(watcher_.get(), path.c_str(), IN_DELETE_SELF); watch >= 0)
    orphans_[watch] = {region.mapping().size(), Clock::now()};
}

bool Regions::HasTooManyOrphans() {
  absl::MutexLock lock(mutex_);
  for (inotify_event event{};
       !orphans_.empty() && read(watcher_.get(), &event, sizeof(event)) > 0;) {
    orphans_.erase(event.wd);
    // If events were lost, the count starts over. It must not stay high forever.
    if ((event.mask & IN_Q_OVERFLOW) != 0) orphans_.clear();
  }
  const Time overdue = Clock::now() - kTimeToUnmap;
  uint64_t bytes = 0;
  for (const auto& [watch, orphan] : orphans_) bytes += orphan.since < overdue ? orphan.bytes : 0;
  return bytes > most_orphaned_;
}

}  // namespace gradwire::server
