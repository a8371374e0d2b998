#include "server/runtime/memory_session.h"

#include <atomic>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"

namespace gradwire::server {
namespace {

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
    // A region that was mapped while the session ended has escaped End.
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
  if (ended()) Revoke(id);
  return id;
}

bool MemorySession::IsLent(uint64_t id) const {
  absl::MutexLock lock(mutex_);
  return loans_.contains(id);
}

void MemorySession::Release(uint64_t id) { Remove(id); }

void MemorySession::Revoke(uint64_t id) {
  const std::optional<Loan> loan = Remove(id);
  if (!loan) return;
  for (const Loan::Extent& extent : loan->extents) extent.region->Retire();
}

void MemorySession::RevokeOlderThan(Time time) {
  std::vector<uint64_t> old;
  {
    absl::MutexLock lock(mutex_);
    for (const auto& [id, loan] : loans_) {
      if (loan.since <= time) old.push_back(id);
    }
  }
  for (const uint64_t id : old) Revoke(id);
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
  RevokeOlderThan(Time::max());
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

std::optional<Loan> MemorySession::Remove(uint64_t id) {
  absl::MutexLock lock(mutex_);
  const auto entry = loans_.extract(id);
  if (!entry) return std::nullopt;
  loan_ended_.Raise();
  return std::move(entry.mapped());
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

void MemorySessions::RevokeLoansOlderThan(Time time) {
  absl::MutexLock lock(mutex_);
  for (const auto& [id, session] : by_id_) session->RevokeOlderThan(time);
}

}  // namespace gradwire::server
