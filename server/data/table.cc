#include "server/data/table.h"

#include <algorithm>

#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

// A client retries within a second or two, and a busy table takes some thousands of Puts in one.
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
      first_ids_(kRememberedPuts) {
  if (journal != nullptr) journal->Create(name_, settings_, first_id);
}

TableInfo Table::info() const {
  absl::ReaderMutexLock lock(mutex_);
  return info_;
}

absl::Status Table::status() const {
  absl::ReaderMutexLock lock(mutex_);
  return StatusLocked();
}

std::optional<PutResult> Table::Repeated(const std::string& request_id) const {
  absl::ReaderMutexLock lock(mutex_);
  return RepeatedLocked(request_id);
}

void Table::Delete() {
  absl::MutexLock lock(mutex_);
  deleted_ = true;
  if (journal_ != nullptr) std::exchange(journal_, nullptr)->Drop(name_);
  Clear();
  changed_.Raise();
  deletion_.Raise();
}

void Table::RestoreCounts(uint64_t added, uint64_t removed,
                          std::vector<Journal::Receipt> receipts) {
  absl::MutexLock lock(mutex_);
  info_.added = added;
  info_.removed = removed;
  info_.dropped = added - info_.size - removed;
  std::ranges::sort(receipts, {}, &Journal::Receipt::first_id);
  for (const Journal::Receipt& receipt : receipts) {
    first_ids_.Add(receipt.request_id, receipt.first_id);
    next_receipt_ = receipt.place + 1;
  }
}

absl::Status Table::CheckWritable() const {
  return journal_ != nullptr ? journal_->status() : StatusLocked();
}

absl::Status Table::StatusLocked() const {
  return deleted_ ? TableNotFound(name_) : absl::OkStatus();
}

std::optional<PutResult> Table::RepeatedLocked(const std::string& request_id) const {
  const uint64_t* first_id = first_ids_.Find(request_id);
  if (first_id == nullptr) return std::nullopt;
  return PutResult{*first_id, info_};
}

PutResult Table::NoteAdded(const std::string& request_id, uint64_t count, PutRecord record) {
  const uint64_t first_id = next_id();
  info_.added += count;
  first_ids_.Add(request_id, first_id);
  if (journal_ != nullptr) {
    journal_->Append(name_, std::move(record),
                     {next_receipt_++ % kRememberedPuts, request_id, first_id}, info_.added);
  }
  changed_.Raise();
  return {first_id, info_};
}

}  // namespace gradwire::server
