#include "server/runtime/memory_budget.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/limits.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {

namespace {

// The allowances for gRPC's buffers and for records, which do not count toward the limit.
constexpr uint64_t kFreeBufferBytes = 128 * kMiB;
constexpr uint64_t kFreeRecordBytes = 32 * kMiB;
// Records are charged in multiples of this size, so that adding one rarely takes the budget's lock.
constexpr uint64_t kRecordStep = 16 * kKiB;

uint64_t Beyond(uint64_t free, uint64_t total) { return total - std::min(free, total); }

}  // namespace

bool RecordMemory::Resize(uint64_t bytes) {
  const uint64_t charge = bytes / kRecordStep * kRecordStep;
  if (charge != charged_ && !budget_.ResizeRecords(charged_, charge)) return false;
  charged_ = charge;
  return true;
}

// The bytes that a reservation and its buffers still hold. Guarded by the budget's mutex.
struct Reservation::Ledger {
  MemoryBudget& budget;
  std::shared_ptr<Account> account;
  uint64_t bytes;
};

Reservation::Reservation(Reservation&& other) noexcept { *this = std::move(other); }

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  if (left_ > 0) ledger_->budget.Release(*ledger_, left_);
  ledger_ = std::move(other.ledger_);
  left_ = std::exchange(other.left_, 0);
  return *this;
}

Reservation::~Reservation() {
  if (left_ > 0) ledger_->budget.Release(*ledger_, left_);
}

Buffer Reservation::Allocate(uint64_t size) {
  if (!ledger_) throw std::bad_alloc();
  return Allocate(size, ledger_->budget.pool());
}

Buffer Reservation::Allocate(uint64_t size, const BufferPool& pool) {
  if (size > left_) throw std::bad_alloc();
  Buffer memory = pool.Allocate(size);
  std::byte* data = memory.get();
  left_ -= size;
  return {data, [memory = std::move(memory), ledger = ledger_, size](std::byte* /*data*/) mutable {
            // Return the block to the pool first, so that the next grantee can reuse it.
            memory.reset();
            ledger->budget.Release(*ledger, size);
          }};
}

Reservation Reservation::Split(uint64_t size) {
  size = std::min(size, left_);
  left_ -= size;
  return ledger_->budget.Split(*ledger_, size);
}

void Reservation::MoveTo(std::shared_ptr<Account> account) {
  ledger_->budget.Move(*ledger_, std::move(account));
}

Account::~Account() {
  if (floor_ > 0) SetFloor(0, 0, "").IgnoreError();
}

absl::Status Account::SetFloor(uint64_t held, uint64_t headroom, std::string_view what) {
  absl::Status status = budget_.SetFloor(*this, held, headroom, what);
  if (status.ok() || held + headroom == 0) return status;
  budget_.floor_shortage().Raise();
  return budget_.SetFloor(*this, held, headroom, what);
}

Future<absl::StatusOr<Reservation>> Account::Reserve(uint64_t bytes, Claimant claimant,
                                                     std::string what) {
  Future<absl::StatusOr<Reservation>> future;
  budget_.Queue({shared_from_this(), bytes, claimant, std::move(what), future.promise()});
  return future;
}

std::optional<Reservation> Account::TryReserve(uint64_t bytes) {
  return budget_.TryReserve(*this, bytes);
}

std::shared_ptr<void> Account::Tie(uint64_t bytes) {
  budget_.ChangeTied(*this, 0, bytes);
  std::shared_ptr<void> tie(this, [self = shared_from_this(), bytes](Account* /*account*/) {
    self->budget_.ChangeTied(*self, bytes, 0);
  });
  budget_.Admit();
  return tie;
}

MemoryBudget::MemoryBudget(uint64_t limit) : limit_(limit), pool_(limit), general_(NewAccount()) {}

MemoryBudget::~MemoryBudget() {
  // The requests are destroyed after the lock is released, because an Account's destructor may take
  // the same lock.
  std::list<Request> abandoned;
  absl::MutexLock lock(mutex_);
  abandoned.swap(requests_);
}

BufferPool MemoryBudget::PoolForModel(std::string_view name) const {
  return regions_->PoolFor(pool_, {RegionOwner::Use::kPublished, absl::StrCat("model ", name)});
}

BufferPool MemoryBudget::PoolForGroup(std::string_view name) const {
  return regions_->PoolFor(pool_, {RegionOwner::Use::kPublished, absl::StrCat("group ", name)});
}

uint64_t MemoryBudget::charged() const {
  absl::MutexLock lock(mutex_);
  return charged_;
}

MemoryBudget::Pin MemoryBudget::NewPin(uint64_t bytes) {
  absl::MutexLock lock(mutex_);
  pinned_ += bytes;
  return {this, [bytes](MemoryBudget* budget) {
            absl::MutexLock unpinning(budget->mutex_);
            budget->pinned_ -= bytes;
          }};
}

MemoryBudget::Pin MemoryBudget::TryChargeBuffers(uint64_t bytes) {
  absl::MutexLock lock(mutex_);
  // A single transfer is always admitted, however large its window is.
  if (buffer_bytes_ == 0) bytes = std::min(bytes, kFreeBufferBytes / 2);
  if (!BuffersFit(buffer_bytes_ + bytes)) return nullptr;
  SetBuffers(buffer_bytes_ + bytes);
  return {this, [bytes](MemoryBudget* budget) {
            absl::MutexLock releasing(budget->mutex_);
            budget->SetBuffers(budget->buffer_bytes_ - bytes);
          }};
}

bool MemoryBudget::HasRoomToWait() const {
  absl::MutexLock lock(mutex_);
  return buffers_->reserved_ <= limit_ / 8 && BuffersFit(buffer_bytes_ + kFreeBufferBytes / 4);
}

bool MemoryBudget::BuffersFit(uint64_t total) const {
  const uint64_t charge = Beyond(kFreeBufferBytes, total);
  if (charge == 0) return true;
  // Waiting transfers keep their buffers, so the largest request must still fit alongside them.
  uint64_t largest = 0;
  for (const Request& request : requests_) largest = std::max(largest, request.bytes);
  return std::max(charged_ - buffers_->reserved_, floors_ + pinned_ + tied_ + largest) + charge <=
         limit_;
}

void MemoryBudget::SetBuffers(uint64_t total) {
  buffer_bytes_ = total;
  Adjust(*buffers_, Beyond(kFreeBufferBytes, total), 0);
}

bool MemoryBudget::ResizeRecords(uint64_t before, uint64_t after) {
  absl::MutexLock lock(mutex_);
  const uint64_t total = record_bytes_ - before + after;
  const uint64_t floor = Beyond(kFreeRecordBytes, total);
  const bool fits = floor <= limit_ / 8 && charged_ - records_->floor_ + floor <= limit_;
  if (floor > records_->floor_ && !fits) return false;
  record_bytes_ = total;
  Adjust(*records_, 0, floor);
  return true;
}

Claimant MemoryBudget::waiting() const {
  absl::MutexLock lock(mutex_);
  Claimant strongest = Claimant::kNobody;
  for (const Request& request : requests_) {
    if (!request.promise.abandoned()) strongest = std::max(strongest, request.claimant);
  }
  return strongest;
}

void MemoryBudget::Admit() {
  // The promises are set outside the lock, because a reservation whose Future has been dropped is
  // released immediately, and that takes the lock.
  std::vector<std::pair<Request, absl::StatusOr<Reservation>>> answers;
  {
    absl::MutexLock lock(mutex_);
    bool others_wait = false;
    for (auto request = requests_.begin(); request != requests_.end();) {
      Account& account = *request->account;
      const uint64_t taken = TakenFrom(account);
      if (request->promise.abandoned() || taken + request->bytes > limit_) {
        absl::Status refusal = Refusal(request->bytes, taken, request->what);
        answers.emplace_back(std::move(*request), std::move(refusal));
      } else if (Fits(account, request->bytes, others_wait)) {
        Reservation reservation = Grant(account, request->bytes);
        answers.emplace_back(std::move(*request), std::move(reservation));
      } else {
        // A request that needs pinned or tied memory does not block the requests behind it.
        others_wait |= floors_ - account.headroom_ + pinned_ + tied_ + request->bytes <= limit_;
        ++request;
        continue;
      }
      request = requests_.erase(request);
    }
  }
  for (auto& [request, answer] : answers) request.promise.Set(std::move(answer));
}

absl::Status MemoryBudget::SetFloor(Account& account, uint64_t held, uint64_t headroom,
                                    std::string_view what) {
  {
    absl::MutexLock lock(mutex_);
    const uint64_t floor = held + headroom;
    const uint64_t others = charged_ - std::max(account.reserved_, account.floor_);
    if (others + std::max(account.reserved_, floor) > limit_) return Refusal(floor, others, what);
    Adjust(account, account.reserved_, floor);
    account.headroom_ = headroom;
  }
  Admit();
  return absl::OkStatus();
}

void MemoryBudget::Queue(Request request) {
  {
    absl::MutexLock lock(mutex_);
    requests_.push_back(std::move(request));
  }
  Admit();
  if (waiting() != Claimant::kNobody) shortage_.Raise();
}

void MemoryBudget::ChangeTied(Account& account, uint64_t before, uint64_t after) {
  absl::MutexLock lock(mutex_);
  tied_ -= Beyond(account.floor_, account.tied_);
  account.tied_ += after - before;
  tied_ += Beyond(account.floor_, account.tied_);
}

uint64_t MemoryBudget::TakenFrom(const Account& account) const {
  const uint64_t taken = floors_ - account.headroom_;
  if (account.tied_ == 0) return taken;
  return taken + std::min(account.tied_, account.headroom_) + tied_ + pinned_;
}

std::optional<Reservation> MemoryBudget::TryReserve(Account& account, uint64_t bytes) {
  absl::MutexLock lock(mutex_);
  if (!Fits(account, bytes, !requests_.empty())) return std::nullopt;
  return Grant(account, bytes);
}

void MemoryBudget::Release(Reservation::Ledger& ledger, uint64_t bytes) {
  {
    absl::MutexLock lock(mutex_);
    ledger.bytes -= bytes;
    Adjust(*ledger.account, ledger.account->reserved_ - bytes, ledger.account->floor_);
    if (requests_.empty()) return;
  }
  Admit();
}

Reservation MemoryBudget::Split(Reservation::Ledger& ledger, uint64_t bytes) {
  absl::MutexLock lock(mutex_);
  ledger.bytes -= bytes;
  Adjust(*ledger.account, ledger.account->reserved_ - bytes, ledger.account->floor_);
  return Grant(*ledger.account, bytes);
}

void MemoryBudget::Move(Reservation::Ledger& ledger, std::shared_ptr<Account> account) {
  absl::MutexLock lock(mutex_);
  Adjust(*ledger.account, ledger.account->reserved_ - ledger.bytes, ledger.account->floor_);
  Adjust(*account, account->reserved_ + ledger.bytes, account->floor_);
  ledger.account.swap(account);
}

void MemoryBudget::Adjust(Account& account, uint64_t reserved, uint64_t floor) {
  charged_ += std::max(reserved, floor) - std::max(account.reserved_, account.floor_);
  floors_ += floor - account.floor_;
  tied_ += Beyond(floor, account.tied_) - Beyond(account.floor_, account.tied_);
  account.reserved_ = reserved;
  account.floor_ = floor;
}

bool MemoryBudget::Fits(const Account& account, uint64_t bytes, bool others_wait) const {
  const uint64_t charge = std::max(account.reserved_, account.floor_);
  const uint64_t added = std::max(account.reserved_ + bytes, account.floor_) - charge;
  return added == 0 || (!others_wait && charged_ + added <= limit_);
}

Reservation MemoryBudget::Grant(Account& account, uint64_t bytes) {
  Adjust(account, account.reserved_ + bytes, account.floor_);
  Reservation reservation;
  reservation.ledger_ =
      std::make_shared<Reservation::Ledger>(*this, account.shared_from_this(), bytes);
  reservation.left_ = bytes;
  return reservation;
}

absl::Status MemoryBudget::Refusal(uint64_t bytes, uint64_t taken, std::string_view what) const {
  const std::string need = absl::StrCat(what, " needs ", FormatBytes(bytes));
  if (bytes > limit_) {
    return Error(Reason::kTooLarge, need, ", more than the server's whole --memory-limit of ",
                 FormatBytes(limit_), ": raise it, or send less");
  }
  return Error(Reason::kMemoryFull, need, ", and ", FormatBytes(taken),
               " of the server's --memory-limit of ", FormatBytes(limit_),
               " is in use: delete a model, keep fewer versions, or raise the limit");
}

}  // namespace gradwire::server
