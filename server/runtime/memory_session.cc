#include "server/runtime/memory_session.h"

#include <atomic>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"

namespace gradwire::server {
namespace {

// The client reads one loan while the next is announced. More would only tie up memory.
constexpr size_t kMostLoans = 3;
// A slow reader never blocks a writer, so while one waits for memory, a loan lasts only this long.
// It is also how long the release of a failed call's loan may take to arrive.
constexpr Seconds kShortLoan{0.2};

// Numbers sessions and loans. A late release from an earlier session then matches no loan.
uint64_t NextNumber() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

void Append(std::vector<Loan::Extent>& extents, const std::shared_ptr<Region>& region,
            const void* start, size_t size) {
  const uint64_t offset = static_cast<const std::byte*>(start) - region->mapping().data();
  if (!extents.empty() && extents.back().region == region &&
      extents.back().offset + extents.back().size == offset) {
    extents.back().size += size;
  } else {
    extents.push_back({region, offset, size});
  }
}

}  // namespace

MemorySession::MemorySession(MemoryBudget& memory, Descriptor socket)
    : memory_(memory),
      upload_owner_{RegionOwner::Use::kUploads, absl::StrCat(NextNumber())},
      socket_(std::move(socket)),
      registration_(regions_.AddClient([this](uint64_t region) { NoteDropped(region); })),
      upload_pool_(regions_.PoolFor(memory.pool(), upload_owner_)),
      download_pool_(regions_.PoolFor(memory.pool(), download_owner_)) {}

std::shared_ptr<Region> MemorySession::Share(const void* address) {
  std::shared_ptr<Region> region = regions_.Find(address);
  if (!region) return nullptr;
  const RegionOwner& owner = region->owner();
  if (owner.use != RegionOwner::Use::kPublished && owner.name != upload_owner_.name) return nullptr;
  absl::MutexLock sending(socket_mutex_);
  if (!socket_) {
    // End cannot have retired a region that was being mapped just then.
    if (owner.use != RegionOwner::Use::kPublished) region->Retire();
    return nullptr;
  }
  if (absl::MutexLock lock(mutex_); sent_.contains(region->id())) return region;
  if (!region->SendTo(socket_)) return nullptr;
  absl::MutexLock lock(mutex_);
  sent_.insert(region->id());
  return region;
}

bool MemorySession::Extend(Loan& loan, const absl::Cord& data) {
  std::vector<std::pair<std::string_view, std::shared_ptr<Region>>> pieces;
  size_t to_copy = 0;
  for (const std::string_view piece : data.Chunks()) {
    if (!pieces.emplace_back(piece, Share(piece.data())).second) to_copy += piece.size();
  }
  if (data.empty() || loan.copied_bytes + to_copy > kChunkBytes) return false;
  if (to_copy > 0 && !loan.copies) {
    loan.copies_charge = memory_.TryChargeBuffers(kChunkBytes);
    if (!loan.copies_charge) return false;
    loan.copies = download_pool_.Allocate(kChunkBytes);
  }
  const std::shared_ptr<Region> copies = to_copy > 0 ? Share(loan.copies.get()) : nullptr;
  if (to_copy > 0 && !copies) return false;
  for (const auto& [piece, region] : pieces) {
    if (region) {
      Append(loan.extents, region, piece.data(), piece.size());
      continue;
    }
    void* copy = std::memcpy(loan.copies.get() + loan.copied_bytes, piece.data(), piece.size());
    loan.copied_bytes += piece.size();
    Append(loan.extents, copies, copy, piece.size());
  }
  if (to_copy < data.size()) loan.data.Append(data);
  return true;
}

uint64_t MemorySession::Lend(Loan loan) {
  const uint64_t id = NextNumber();
  loan.since = Clock::now();
  {
    absl::MutexLock lock(mutex_);
    loans_.emplace(id, std::move(loan));
  }
  if (ended()) Revoke([](const Loan& /*loan*/) { return true; });
  return id;
}

bool MemorySession::IsLent(uint64_t id) const {
  absl::MutexLock lock(mutex_);
  return loans_.contains(id);
}

void MemorySession::Release(uint64_t id) {
  decltype(loans_)::node_type freed_after_the_lock;
  absl::MutexLock lock(mutex_);
  freed_after_the_lock = loans_.extract(id);
  loan_ended_.Raise();
}

void MemorySession::Abandon(uint64_t id) {
  absl::MutexLock lock(mutex_);
  if (const auto loan = loans_.find(id); loan != loans_.end())
    loan->second.abandoned = Clock::now();
}

void MemorySession::Revoke(absl::FunctionRef<bool(const Loan&)> is_due) {
  std::vector<Loan> freed_after_the_lock;
  absl::MutexLock lock(mutex_);
  for (auto next = loans_.begin(); next != loans_.end();) {
    const auto loan = next++;
    if (!is_due(loan->second)) continue;
    for (const Loan::Extent& extent : loan->second.extents) extent.region->Retire();
    freed_after_the_lock.push_back(std::move(loans_.extract(loan).mapped()));
    loan_ended_.Raise();
  }
}

void MemorySession::Notify(const Grant& grant) {
  absl::MutexLock lock(mutex_);
  notices_.grants[grant.upload] = grant;
  notice_queued_.Raise();
}

MemorySession::Notices MemorySession::TakeNotices() {
  absl::MutexLock lock(mutex_);
  return std::exchange(notices_, {});
}

void MemorySession::End() {
  {
    absl::MutexLock lock(socket_mutex_);
    if (!std::exchange(socket_, {})) return;
  }
  registration_.reset();
  regions_.Retire(&upload_owner_);
  regions_.Retire(&download_owner_);
  Revoke([](const Loan& /*loan*/) { return true; });
  notice_queued_.Raise();
}

bool MemorySession::ended() const {
  absl::MutexLock lock(socket_mutex_);
  return !socket_;
}

void MemorySession::NoteDropped(uint64_t region) {
  absl::MutexLock lock(mutex_);
  if (sent_.erase(region) == 0) return;
  notices_.dropped.push_back(region);
  notice_queued_.Raise();
}

bool CallLoans::HasRoom(const std::shared_ptr<MemorySession>& session) {
  session_ = session;
  while (!ids_.empty() && !session_->IsLent(ids_.front())) ids_.pop_front();
  return ids_.size() < kMostLoans;
}

void CallLoans::Abandon() {
  for (const uint64_t id : ids_) session_->Abandon(id);
}

void MemorySessions::Add(const std::string& id, std::shared_ptr<MemorySession> session) {
  {
    absl::MutexLock lock(mutex_);
    by_id_[id].swap(session);
  }
  if (session) session->End();
}

void MemorySessions::Remove(const std::string& id, MemorySession& session) {
  {
    absl::MutexLock lock(mutex_);
    const auto found = by_id_.find(id);
    if (found != by_id_.end() && found->second.get() == &session) by_id_.erase(found);
  }
  session.End();
}

std::shared_ptr<MemorySession> MemorySessions::Find(std::string_view id) const {
  absl::MutexLock lock(mutex_);
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

void MemorySessions::RevokeLoans(Time now, Seconds longest, bool writer_waits) {
  const auto is_due = [&](const Loan& loan) {
    const bool blocks = writer_waits && !loan.data.empty();
    return now - loan.since > (blocks ? kShortLoan : longest) ||
           loan.abandoned < After(now, -kShortLoan);
  };
  absl::MutexLock lock(mutex_);
  for (const auto& [id, session] : by_id_) session->Revoke(is_due);
}

}  // namespace gradwire::server
