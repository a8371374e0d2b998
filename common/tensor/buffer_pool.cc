#include "common/tensor/buffer_pool.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <list>
#include <map>
#include <new>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/base/limits.h"

namespace gradwire {
namespace {

// Smaller blocks are not pooled, because malloc reuses them well enough.
constexpr size_t kSmallestPooled = 64 * kKiB;

class PrivateBlock final : public BufferPool::Block {
 public:
  explicit PrivateBlock(size_t size)
      : size_(size + BufferPool::kPageOffset),
        start_(mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (start_ == MAP_FAILED) throw std::bad_alloc();
    // Huge pages avoid most page faults and TLB misses. The kernel is free to ignore this advice.
    if (size_ >= 2 * kMiB) madvise(start_, size_, MADV_HUGEPAGE);
  }
  ~PrivateBlock() override { munmap(start_, size_); }

  std::byte* data() const override {
    return static_cast<std::byte*>(start_) + BufferPool::kPageOffset;
  }

 private:
  const size_t size_;
  void* const start_;
};

}  // namespace

// The state that a pool's copies and its outstanding buffers share.
class BufferPool::Blocks {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Only blocks with the same size and owner can stand in for each other.
  using Kind = std::pair<size_t, std::string>;

  explicit Blocks(uint64_t ceiling) : ceiling_(ceiling) {}
  ~Blocks() { DropSpareSince(Time::max()); }

  // Counts a block as used, and returns a spare one, or null if the caller must map a new one.
  std::shared_ptr<Block> Take(const Kind& kind) {
    absl::MutexLock lock(mutex_);
    used_ += kind.first;
    Usage& usage = by_owner_[kind.second];
    usage.used += kind.first;
    peaks_ += std::max(usage.peak, usage.used) - usage.peak;
    usage.peak = std::max(usage.peak, usage.used);
    // Of the spare blocks of this kind, the most recently freed is the likeliest to be in the
    // cache.
    if (const auto [first, last] = by_kind_.equal_range(kind); first != last) {
      if (std::shared_ptr<Block> block = Remove(std::prev(last)->second); block->reusable())
        return block;
    }
    // Keeping up to twice the peak use leaves room for alternating phases that use different sizes.
    // Owners cannot use each other's blocks, so their peaks add up even if they take turns.
    while (!by_age_.empty() && used_ + spare_ > std::min(ceiling_, 2 * peaks_))
      Remove(by_age_.begin());
    return nullptr;
  }

  // Ends the use of a block. `block` is null if it could not be mapped.
  void Give(std::shared_ptr<Block> block, Kind kind) {
    absl::MutexLock lock(mutex_);
    used_ -= kind.first;
    by_owner_[kind.second].used -= kind.first;
    if (!block || !block->reusable()) return;
    spare_ += kind.first;
    by_owner_[kind.second].spare += kind.first;
    ASAN_POISON_MEMORY_REGION(block->data(), kind.first);
    const auto entry = by_kind_.emplace(std::move(kind), by_age_.end());
    entry->second =
        by_age_.insert(by_age_.end(), {std::move(block), entry, std::chrono::steady_clock::now()});
  }

  void DropSpareSince(Time time) {
    absl::MutexLock lock(mutex_);
    for (auto next = by_age_.begin(); next != by_age_.end();) {
      const auto spare = next++;
      if (spare->since <= time || !spare->block->reusable()) Remove(spare);
    }
    for (auto& [owner, usage] : by_owner_) {
      if (usage.spare == 0) peaks_ -= std::exchange(usage.peak, usage.used) - usage.used;
    }
    std::erase_if(by_owner_, [](const auto& entry) { return entry.second.peak == 0; });
  }

  uint64_t spare_bytes() {
    absl::MutexLock lock(mutex_);
    return spare_;
  }

 private:
  struct Usage {
    uint64_t used = 0;
    uint64_t spare = 0;
    uint64_t peak = 0;
  };
  struct Spare;
  using ByKind = std::multimap<Kind, std::list<Spare>::iterator>;
  struct Spare {
    std::shared_ptr<Block> block;
    ByKind::iterator entry;
    Time since;
  };

  std::shared_ptr<Block> Remove(std::list<Spare>::iterator spare)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::shared_ptr<Block> block = std::move(spare->block);
    const size_t size = spare->entry->first.first;
    ASAN_UNPOISON_MEMORY_REGION(block->data(), size);
    spare_ -= size;
    by_owner_[spare->entry->first.second].spare -= size;
    by_kind_.erase(spare->entry);
    by_age_.erase(spare);
    return block;
  }

  const uint64_t ceiling_;
  absl::Mutex mutex_;
  std::list<Spare> by_age_ ABSL_GUARDED_BY(mutex_);
  ByKind by_kind_ ABSL_GUARDED_BY(mutex_);
  uint64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, Usage> by_owner_ ABSL_GUARDED_BY(mutex_);
  uint64_t peaks_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t spare_ ABSL_GUARDED_BY(mutex_) = 0;
};

BufferPool::BufferPool(uint64_t ceiling) : blocks_(std::make_shared<Blocks>(ceiling)) {}

BufferPool BufferPool::For(std::string owner, Mapper mapper) const {
  BufferPool view = *this;
  view.owner_ = std::move(owner);
  view.mapper_ = std::move(mapper);
  return view;
}

Buffer BufferPool::Allocate(size_t size) const {
  if (size < kSmallestPooled) {
    return {static_cast<std::byte*>(::operator new(size)),
            [](std::byte* block) { ::operator delete(block); }};
  }
  // The lease exists before the block does, so that a failure to map it is accounted for too.
  struct Lease {
    ~Lease() { blocks->Give(std::move(block), std::move(kind)); }

    std::shared_ptr<Blocks> blocks;
    Blocks::Kind kind;
    std::shared_ptr<Block> block = blocks->Take(kind);
  };
  auto lease = std::make_shared<Lease>(blocks_, Blocks::Kind(size, owner_));
  if (!lease->block && mapper_) lease->block = mapper_(size);
  if (!lease->block && mapper_) {
    // The private block must not be kept under this owner, whose next mapping may succeed.
    lease.reset();
    lease = std::make_shared<Lease>(blocks_, Blocks::Kind(size, ""));
  }
  if (!lease->block) lease->block = std::make_shared<PrivateBlock>(size);
  return {lease, lease->block->data()};
}

void BufferPool::DropSpareSince(std::chrono::steady_clock::time_point time) const {
  blocks_->DropSpareSince(time);
}

uint64_t BufferPool::spare_bytes() const { return blocks_->spare_bytes(); }

}  // namespace gradwire
