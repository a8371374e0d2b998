#include "server/data/table.h"

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

constexpr size_t kRememberedPuts = 16384;

}  // namespace

absl::Status TableNotFound(std::string_view name) {
  return Error(Reason::kTableNotFound, "there is no table ", Quoted(name),
               ": create it first, with a capacity");
}

Table::Table(std::string name, TableSettings settings, uint64_t first_id, TableMemory& memory,
             Journal* journal)
    : first_id_(first_id),
      memory_(memory),
      journal_(journal),
      info_{name, settings},
      charge_(memory),
      name_(std::move(name)),
      settings_(settings),
      receipts_(kRememberedPuts, memory.budget()) {
  if (journal != nullptr) journal->Create(name_, settings_, first_id);
}

TableInfo Table::info() const {
  absl::ReaderMutexLock lock(mutex_);
  return InfoLocked();
}

TableInfo Table::InfoLocked() const {
  TableInfo info = info_;
  info.sampled = sampled_;
  info.dropped_overflow = info.dropped - info.dropped_stale - info.dropped_expired;
  return info;
}

TableInfo Table::InfoSinceStart() const {
  absl::ReaderMutexLock lock(mutex_);
  TableInfo info = InfoLocked();
  for (const auto count :
       {&TableInfo::added, &TableInfo::removed, &TableInfo::dropped, &TableInfo::dropped_overflow,
        &TableInfo::dropped_stale, &TableInfo::dropped_expired}) {
    info.*count -= restored_.*count;
  }
  return info;
}

absl::Status Table::status() const {
  absl::ReaderMutexLock lock(mutex_);
  return StatusLocked();
}

absl::StatusOr<std::optional<PutResult>> Table::Repeated(const RequestId& request) const {
  absl::ReaderMutexLock lock(mutex_);
  return RepeatedLocked(request);
}

void Table::Delete() {
  absl::MutexLock lock(mutex_);
  deleted_ = true;
  if (journal_ != nullptr) std::exchange(journal_, nullptr)->Drop(name_);
  Clear();
  changed_.Raise();
  deletion_.Raise();
}

void Table::RestoreCounts(uint64_t added, Journal::Departures departures,
                          const Journal::Receipts::Saved& receipts) {
  absl::MutexLock lock(mutex_);
  info_.added = added;
  info_.removed = departures.removed;
  info_.dropped = added - info_.size - departures.removed;
  info_.dropped_stale = departures.stale;
  info_.dropped_expired = departures.expired;
  restored_ = InfoLocked();
  if (!receipts.entries.empty()) next_receipt_ = receipts.entries.back().value.serial + 1;
  std::vector<uint64_t> forgotten;
  receipts_.Restore(receipts, [&](const auto& entry) { forgotten.push_back(entry.value.serial); });
  ForgetReceipts(forgotten);
}

void Table::ForgetReceipts(const std::vector<uint64_t>& serials) {
  if (journal_ == nullptr) return;
  for (const uint64_t serial : serials) journal_->ForgetReceipt(name_, serial, receipts_.horizon());
}

absl::Status Table::CheckWritable() const {
  return journal_ != nullptr ? journal_->status() : StatusLocked();
}

absl::Status Table::StatusLocked() const {
  return deleted_ ? TableNotFound(name_) : absl::OkStatus();
}

absl::StatusOr<std::optional<PutResult>> Table::RepeatedLocked(const RequestId& request) const {
  GW_ASSIGN_OR_RETURN(const Journal::Answer* first, receipts_.Find(request));
  if (first == nullptr) return std::nullopt;
  return PutResult{first->first_id, InfoLocked()};
}

PutResult Table::NoteAdded(const RequestId& request, uint64_t count, PutRecord record) {
  const Journal::Receipts::Entry receipt{
      request.key(), request.sender(), request.sequence, {next_receipt_++, next_id()}};
  info_.added += count;
  if (journal_ != nullptr) journal_->Append(name_, std::move(record), receipt, info_.added);
  std::vector<uint64_t> forgotten;
  receipts_.Add(receipt, [&](const auto& entry) { forgotten.push_back(entry.value.serial); });
  ForgetReceipts(forgotten);
  changed_.Raise();
  return {receipt.value.first_id, InfoLocked()};
}

}  // namespace gradwire::server
