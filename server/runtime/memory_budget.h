// Keeps the server under its memory limit. Code that needs memory first asks an Account for a
// Reservation, waiting if necessary, and then allocates its buffers from that reservation.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/tensor/buffer_pool.h"
#include "server/runtime/future.h"
#include "server/runtime/regions.h"
#include "server/runtime/signal.h"

namespace gradwire::server {

class Account;
class MemoryBudget;

// Bytes that the budget has granted. Bytes allocated as a buffer return to the budget when that
// buffer is freed. The unallocated bytes return when the Reservation is destroyed.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept;
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation();

  // Allocates `size` of the reserved bytes. Throws std::bad_alloc if fewer remain unallocated, or
  // if the allocation fails.
  Buffer Allocate(uint64_t size);
  // The same, from a view of the budget's pool.
  Buffer Allocate(uint64_t size, const BufferPool& pool);
  // Moves up to `size` of the unallocated bytes into a new reservation.
  Reservation Split(uint64_t size);
  // Transfers the charge to `account`, including that for buffers that are already allocated.
  void MoveTo(std::shared_ptr<Account> account);

 private:
  friend class MemoryBudget;
  struct Ledger;

  std::shared_ptr<Ledger> ledger_;
  uint64_t left_ = 0;
};

// Says whom a reservation is for. The higher the value, the more the server may do to make room:
// only for a kWriter, which creates a model version, does it cut off slow readers of old versions.
enum class Claimant : uint8_t { kNobody, kUpload, kWriter };

// One user's share of the budget. An account may have a floor, which is memory that is always kept
// available for it. The account is charged the larger of its floor and its reservations, so
// reservations that fit within the floor are granted immediately.
class Account : public std::enable_shared_from_this<Account> {
 public:
  explicit Account(MemoryBudget& budget) : budget_(budget) {}
  ~Account();

  // Sets the floor to `held + headroom`. `held` is memory that is permanently in use, and
  // `headroom` is kept available for later reservations. If the floor does not fit, nothing changes
  // and the error describes the memory as `what`.
  absl::Status SetFloor(uint64_t held, uint64_t headroom, std::string_view what);

  // Reserves all of `bytes` at once. Requests are granted in arrival order. A request that no
  // amount of waiting could satisfy fails immediately, with an error that describes the memory as
  // `what`.
  Future<absl::StatusOr<Reservation>> Reserve(uint64_t bytes, Claimant claimant, std::string what);
  // Reserves memory that the caller can do without, or returns nullopt. It never waits, and never
  // takes memory ahead of waiting requests.
  std::optional<Reservation> TryReserve(uint64_t bytes);
  // Says, while the result lives, that `bytes` of this account's reservations cannot be freed until
  // it is granted more. A request of the account that does not fit beside all such memory would
  // wait forever, and so fails instead.
  std::shared_ptr<void> Tie(uint64_t bytes);

 private:
  friend class MemoryBudget;

  MemoryBudget& budget_;
  // Guarded by the budget's mutex.
  uint64_t reserved_ = 0;
  uint64_t floor_ = 0;
  uint64_t headroom_ = 0;
  uint64_t tied_ = 0;
};

// Charges the budget for the records of one round history or request log. Such a log grows while
// there is room, and otherwise drops its oldest records. Not thread-safe: the owner must lock.
class RecordMemory {
 public:
  explicit RecordMemory(MemoryBudget& budget) : budget_(budget) {}
  RecordMemory(const RecordMemory&) = delete;
  ~RecordMemory() { Resize(0); }

  // Sets the log's size to `bytes`. Returns false, and changes nothing, if there is no room. A size
  // below 16 KiB always fits.
  bool Resize(uint64_t bytes);

 private:
  MemoryBudget& budget_;
  uint64_t charged_ = 0;
};

// Divides the memory limit among accounts. Thread-safe. The budget must outlive its accounts, its
// reservations and their buffers.
class MemoryBudget {
 public:
  explicit MemoryBudget(uint64_t limit);
  ~MemoryBudget();

  std::shared_ptr<Account> NewAccount() { return std::make_shared<Account>(*this); }
  // Returns the shared account for transfers, which has no floor.
  Account& general() const { return *general_; }
  // Allocates without a reservation. Use it for memory that an account's floor already covers.
  const BufferPool& pool() const { return pool_; }
  // These return the pools for a model's versions and for a group's results, which clients on this
  // host read where they lie.
  BufferPool PoolForModel(std::string_view name) const;
  BufferPool PoolForGroup(std::string_view name) const;
  Regions& regions() const { return *regions_; }

  // A pin tells the budget, while the pin lives, that `bytes` of reserved memory will not be freed
  // until other callers have been served. A request that needs this memory does not block the
  // requests behind it, because it may be waiting for exactly those callers.
  using Pin = std::shared_ptr<void>;
  Pin NewPin(uint64_t bytes);

  // Charges for the bytes that gRPC buffers for one transfer, until the result is destroyed.
  // Returns null if there is no room. The first 128 MiB of all such buffers do not count toward the
  // limit, so that a full server can still move tensors.
  Pin TryChargeBuffers(uint64_t bytes);
  // Returns whether one more transfer may hold its gRPC buffers while it waits, and still leave
  // buffer space for the transfers that can make progress.
  bool HasRoomToWait() const;

  uint64_t limit() const { return limit_; }
  uint64_t charged() const;

  // Returns the highest Claimant that is waiting for memory, or kNobody.
  Claimant waiting() const;
  // Raised when a request starts to wait.
  Signal& shortage() { return shortage_; }
  // Raised when a floor does not fit, before it is refused. Subscribers free at once what they can
  // do without. They may be called under any lock but the budget's.
  Signal& floor_shortage() { return floor_shortage_; }
  // Grants the waiting requests that fit. Releasing memory does this automatically. Call Admit when
  // a waiting caller may have given up, because that can unblock the requests behind it.
  void Admit();

 private:
  friend class Account;
  friend class RecordMemory;
  friend class Reservation;

  // A call to Account::Reserve that has not been answered yet.
  struct Request {
    std::shared_ptr<Account> account;
    uint64_t bytes;
    Claimant claimant;
    std::string what;
    Promise<absl::StatusOr<Reservation>> promise;
  };

  absl::Status SetFloor(Account& account, uint64_t held, uint64_t headroom, std::string_view what);
  bool ResizeRecords(uint64_t before, uint64_t after);
  // Returns whether gRPC's buffers may grow to `total` bytes.
  bool BuffersFit(uint64_t total) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void SetBuffers(uint64_t total) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Queue(Request request);
  void ChangeTied(Account& account, uint64_t before, uint64_t after);
  // Returns how much of the limit the account's next request cannot have, however long it waits.
  uint64_t TakenFrom(const Account& account) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::optional<Reservation> TryReserve(Account& account, uint64_t bytes);
  void Release(Reservation::Ledger& ledger, uint64_t bytes);
  Reservation Split(Reservation::Ledger& ledger, uint64_t bytes);
  void Move(Reservation::Ledger& ledger, std::shared_ptr<Account> account);

  // Sets an account's reserved bytes and floor, and updates the budget's totals.
  void Adjust(Account& account, uint64_t reserved, uint64_t floor)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns whether `bytes` can be granted. If `others_wait`, only the account's floor may be used.
  bool Fits(const Account& account, uint64_t bytes, bool others_wait) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Reservation Grant(Account& account, uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Builds the error for a request of `bytes` when `taken` bytes of the limit are unavailable.
  absl::Status Refusal(uint64_t bytes, uint64_t taken, std::string_view what) const;

  const uint64_t limit_;
  const BufferPool pool_;
  const std::shared_ptr<Regions> regions_ = std::make_shared<Regions>(limit_ / 8);
  Signal shortage_;
  Signal floor_shortage_;
  mutable absl::Mutex mutex_;
  uint64_t charged_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t floors_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t pinned_ ABSL_GUARDED_BY(mutex_) = 0;
  // The bytes that accounts have tied beyond their floors.
  uint64_t tied_ ABSL_GUARDED_BY(mutex_) = 0;
  // The total sizes of gRPC's buffers and of all records. Each has an allowance outside the limit,
  // and the excess is charged to `buffers_` or `records_`.
  uint64_t buffer_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t record_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  const std::shared_ptr<Account> buffers_ = NewAccount();
  const std::shared_ptr<Account> records_ = NewAccount();
  std::list<Request> requests_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Account> general_;
};

}  // namespace gradwire::server
