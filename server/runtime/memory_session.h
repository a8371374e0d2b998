// What the server shares with the clients on its host: the regions that each has mapped, and the
// bytes that each is still reading. The RPC layer carries the messages.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/cord.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

// The data of one downloaded chunk, which a client reads where it lies. Holding the loan keeps that
// memory from being reused.
struct Loan {
  struct Extent {
    std::shared_ptr<Region> region;
    uint64_t offset;
    uint64_t size;
  };

  std::vector<Extent> extents;
  absl::Cord data;
  // Holds copies of the pieces that do not lie in a region that the client may read.
  Buffer copies;
  MemoryBudget::Pin copies_charge;
  size_t copied_bytes = 0;
  Time since;
  // When the call failed, if it has. The client may then never see this loan.
  Time abandoned = Time::max();
};

// One client's session. Thread-safe.
class MemorySession {
 public:
  // Grant and Notices mirror the messages in transport.proto.
  struct Grant {
    uint64_t upload = 0;
    uint64_t region = 0;
    bool in_place = false;
    uint64_t consumed = 0;
  };
  struct Notices {
    std::map<uint64_t, Grant> grants;
    std::vector<uint64_t> dropped;
  };

  // `socket` must be connected to a peer that has proved to be the client.
  MemorySession(MemoryBudget& memory, Descriptor socket);

  // The pools of memory that only this client can map: to write, and to read.
  const BufferPool& uploads() const { return upload_pool_; }
  const BufferPool& downloads() const { return download_pool_; }
  // Returns the region of `address` once the client has it. Returns null if the memory is in no
  // region that this client may map, or if the region cannot be sent now.
  std::shared_ptr<Region> Share(const void* address);

  // Appends `data` to a loan. Returns false, and changes nothing, if the loan has no room for it or
  // no memory can be shared.
  bool Extend(Loan& loan, const absl::Cord& data);
  // Keeps `loan` until the client releases the returned id.
  uint64_t Lend(Loan loan);
  bool IsLent(uint64_t id) const;
  void Release(uint64_t id);
  void Abandon(uint64_t id);
  // Ends the loans for which `is_due` returns true, although the client may still be reading them.
  // Their regions are never used again, so it cannot read other bytes.
  void Revoke(absl::FunctionRef<bool(const Loan&)> is_due);
  // Raised when a loan ends.
  Signal& loan_ended() { return loan_ended_; }

  // Queues a grant for the client. It replaces an earlier one of the same upload.
  void Notify(const Grant& grant);
  Notices TakeNotices();
  Signal& notice_queued() { return notice_queued_; }

  // Revokes every loan, gives up the session's own regions, and shares nothing more.
  void End();
  bool ended() const;

 private:
  void NoteDropped(uint64_t region);

  MemoryBudget& memory_;
  Regions& regions_ = memory_.regions();
  const RegionOwner upload_owner_;
  const RegionOwner download_owner_{RegionOwner::Use::kDownloads, upload_owner_.name};
  Signal loan_ended_;
  Signal notice_queued_;
  // Regions calls NoteDropped under its own lock, so `mutex_` is never held while calling Regions
  // or freeing a buffer. `socket_mutex_` is.
  mutable absl::Mutex socket_mutex_ ABSL_ACQUIRED_BEFORE(mutex_);
  Descriptor socket_ ABSL_GUARDED_BY(socket_mutex_);
  mutable absl::Mutex mutex_;
  absl::flat_hash_set<uint64_t> sent_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Loan> loans_ ABSL_GUARDED_BY(mutex_);
  Notices notices_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<void> registration_;
  const BufferPool upload_pool_;
  const BufferPool download_pool_;
};

// The loans of one call, which may send many bundles. Not thread-safe.
class CallLoans {
 public:
  // Returns whether the client has released enough loans for another to be made in `session`.
  bool HasRoom(const std::shared_ptr<MemorySession>& session);
  // Requires HasRoom. Returns the loan's id.
  uint64_t Lend(Loan loan) { return ids_.emplace_back(session_->Lend(std::move(loan))); }
  // Says that the call has failed.
  void Abandon();

 private:
  std::shared_ptr<MemorySession> session_;
  std::deque<uint64_t> ids_;
};

// The open sessions, by the ids that their clients chose. Thread-safe.
class MemorySessions {
 public:
  // Ends any earlier session with this id.
  void Add(const std::string& id, std::shared_ptr<MemorySession> session);
  // Ends `session`, and forgets it.
  void Remove(const std::string& id, MemorySession& session);
  // Returns null if there is none.
  std::shared_ptr<MemorySession> Find(std::string_view id) const;
  // Revokes the loans that are older than `longest`, and those of failed calls. If `writer_waits`,
  // it soon revokes those that hold memory which the writer might need.
  void RevokeLoans(Time now, Seconds longest, bool writer_waits);

 private:
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<MemorySession>> by_id_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
