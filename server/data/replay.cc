#include "server/data/replay.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/codec.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

// The largest mass of a row. It is low enough that the total mass of any replay stays finite.
constexpr double kMaxMass = 1e280;
// How many rows ahead Sample prefetches. It is enough to hide a cache miss even if rows are small.
constexpr size_t kPrefetchRows = 8;

// Returns the specs of one row: those of `sent` without their first dimension, which must be the
// same in all of them.
absl::StatusOr<Layout> RowOf(const Layout& sent) {
  if (sent.size() == 0)
    return Error(Reason::kInvalidRequest, "a replay's rows need a column: put at least one tensor");
  Layout row;
  for (const Layout::Entry& entry : sent) {
    const TensorSpec& spec = entry.spec;
    if (spec.shape.empty() || spec.shape[0] != sent[0].spec.shape[0]) {
      return Error(Reason::kInvalidTensor, "column ", Quoted(spec.name), " is ", FormatType(spec),
                   spec.shape.empty()
                       ? ""
                       : " but " + Quoted(sent[0].spec.name) + " is " + FormatType(sent[0].spec),
                   ": give every column the rows as its first dimension");
    }
    GW_RETURN_IF_ERROR(row.Add({.name = spec.name,
                                .dtype = spec.dtype,
                                .shape = {spec.shape.begin() + 1, spec.shape.end()},
                                .is_buffer = spec.is_buffer}));
  }
  return row;
}

}  // namespace

absl::StatusOr<uint64_t> Replay::CountRows(const Layout& sent) const {
  absl::ReaderMutexLock lock(mutex_);
  return CountRowsLocked(sent);
}

absl::StatusOr<PutResult> Replay::Add(const RequestId& request, const Bundle& rows,
                                      std::span<const double> priorities) {
  const Layout& sent = *rows.layout;
  absl::MutexLock lock(mutex_);
  GW_ASSIGN_OR_RETURN(const uint64_t count, CountRowsLocked(sent));
  GW_ASSIGN_OR_RETURN(std::optional<PutResult> first, RepeatedLocked(request));
  if (first) return *std::move(first);
  std::vector<double> masses;
  if (!priorities.empty()) {
    GW_ASSIGN_OR_RETURN(masses, MassesOf(priorities, count));
  }
  GW_RETURN_IF_ERROR(CheckWritable());
  if (columns_.empty()) GW_RETURN_IF_ERROR(FixColumns(sent, /*restoring=*/false));
  masses.resize(masses_ ? count : 0, highest_mass_ > 0 ? highest_mass_ : 1);
  Write(rows, masses);
  PutResult result =
      NoteAdded(request, count, {.key = info_.added, .tensors = rows, .masses = std::move(masses)});
  EraseOverwritten();
  return result;
}

absl::Status Replay::Restore(const PutRecord& record) {
  absl::MutexLock lock(mutex_);
  GW_ASSIGN_OR_RETURN(const uint64_t count, CountRowsLocked(*record.tensors.layout));
  if (record.masses.size() != (alpha() > 0 ? count : 0))
    return absl::DataLossError("a saved Put does not have one priority for each row");
  if (columns_.empty()) GW_RETURN_IF_ERROR(FixColumns(*record.tensors.layout, /*restoring=*/true));
  info_.added = record.key;
  Write(record.tensors, record.masses);
  info_.added += count;
  return absl::OkStatus();
}

void Replay::RestoreMass(const Journal::Mass& mass) {
  absl::MutexLock lock(mutex_);
  if (masses_ && mass.row >= info_.dropped && mass.row < info_.added) {
    SetMasses({{mass.row % settings().capacity}}, {{mass.mass}});
  }
}

void Replay::EraseOverwritten() {
  for (; records_.size() > 1 && records_[1] <= info_.dropped; records_.pop_front()) {
    journal_->Erase(name(), {{records_[0], (records_[1] - records_[0]) * row_.plain_bytes()}}, {});
  }
}

void Replay::Write(const Bundle& rows, std::span<const double> masses) {
  const Layout& sent = *rows.layout;
  const uint64_t count = sent[0].spec.shape[0];
  const uint64_t capacity = settings().capacity;
  // A Put of no rows needs no entry: the next Put has the same key, and overwrites its record.
  if (journal_ != nullptr && count > 0) records_.push_back(info_.added);
  if (masses_) {
    std::vector<uint64_t> slots(count);
    for (uint64_t i = 0; i < count; ++i) slots[i] = (info_.added + i) % capacity;
    SetMasses(slots, masses);
  }
  const Store store = StoreFor(charge_.bytes());
  for (uint64_t done = count - std::min(count, capacity); done < count;) {
    const uint64_t slot = (info_.added + done) % capacity;
    const uint64_t run = std::min(count - done, capacity - slot);
    for (size_t column = 0; column < row_.size(); ++column) {
      const uint64_t width = row_[column].plain_bytes();
      if (width == 0) continue;
      const uint32_t source = sent[sent.Find(row_[column].spec.name).value_or(0)].owner;
      Copy(rows.tensors[source].get() + done * width, run * width,
           columns_[column].get() + slot * width, store);
    }
    done += run;
  }
  info_.size = std::min(capacity, info_.added + count);
  info_.size_bytes = info_.size * row_.plain_bytes();
  info_.dropped = info_.added + count - info_.size;
}

absl::StatusOr<std::shared_ptr<const Layout>> Replay::BatchLayout(uint64_t batch_size,
                                                                  uint64_t min_size) const {
  absl::ReaderMutexLock lock(mutex_);
  GW_RETURN_IF_ERROR(StatusLocked());
  if (batch_size == 0 || batch_size > kMaxRows) {
    return Error(batch_size == 0 ? Reason::kInvalidRequest : Reason::kLimitExceeded,
                 "batch_size is ", batch_size, ": use 1 to ", kMaxRows);
  }
  if (min_size > settings().capacity) {
    return Error(Reason::kInvalidRequest, "min_size is ", min_size, ", and replay ", Quoted(name()),
                 " can never hold more than ", settings().capacity, " rows: lower it");
  }
  if (info_.size < min_size) {
    return Error(Reason::kTooFewRows, "replay ", Quoted(name()), " has ", info_.size,
                 " rows, and a sample needs ", min_size, ": put more, or set wait");
  }
  auto layout = std::make_shared<Layout>();
  for (const Layout::Entry& column : row_) {
    TensorSpec spec = column.spec;
    spec.shape.insert(spec.shape.begin(), batch_size);
    GW_RETURN_IF_ERROR(layout->Add(std::move(spec)));
  }
  return layout;
}

absl::StatusOr<Replay::Draw> Replay::Sample(const Bundle& batch, double beta, uint64_t seed) const {
  const uint64_t count = (*batch.layout)[0].spec.shape[0];
  std::mt19937_64 random(seed);
  std::vector<double> points(count);
  for (double& point : points) point = static_cast<double>(random() >> 11) * 0x1p-53;

  absl::ReaderMutexLock lock(mutex_);
  GW_RETURN_IF_ERROR(StatusLocked());
  std::vector<uint64_t> slots;
  Draw draw{.weights = std::vector<double>(count, 1)};
  if (masses_ && masses_->total() > 0) {
    for (double& point : points) point *= masses_->total();
    slots = masses_->Find(std::move(points));
    for (size_t i = 0; i < count; ++i) draw.weights[i] = masses_->mass(slots[i]);
    const double least = std::ranges::min(draw.weights);
    for (double& weight : draw.weights) weight = std::pow(least / weight, beta);
  } else {
    for (const double point : points) {
      slots.push_back(static_cast<uint64_t>(point * static_cast<double>(info_.size)));
    }
  }
  for (size_t column = 0; column < row_.size(); ++column) {
    const uint64_t width = row_[column].plain_bytes();
    const std::byte* rows = columns_[column].get();
    for (size_t i = 0; i < count && width > 0; ++i) {
      if (i + kPrefetchRows < count) __builtin_prefetch(rows + slots[i + kPrefetchRows] * width);
      std::memcpy(batch.tensors[column].get() + i * width, rows + slots[i] * width, width);
    }
  }
  const uint64_t newest = info_.added - 1;
  for (const uint64_t slot : slots) {
    draw.ids.push_back(first_id_ + newest - (newest - slot) % settings().capacity);
  }
  sampled_ += count;
  return draw;
}

absl::StatusOr<uint64_t> Replay::UpdatePriorities(std::span<const uint64_t> ids,
                                                  std::span<const double> priorities) {
  GW_ASSIGN_OR_RETURN(std::vector<double> masses, MassesOf(priorities, ids.size()));
  absl::MutexLock lock(mutex_);
  GW_RETURN_IF_ERROR(CheckWritable());
  std::vector<uint64_t> slots;
  std::vector<Journal::Mass> changes;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] >= next_id()) {
      return Error(Reason::kInvalidRequest, "replay ", Quoted(name()), " has never had a row ",
                   ids[i], ": send the ids exactly as Sample returned them, as 64-bit integers");
    }
    if (ids[i] < next_id() - info_.size) continue;
    masses[slots.size()] = masses[i];
    slots.push_back((ids[i] - first_id_) % settings().capacity);
    if (masses_ && journal_ != nullptr)
      changes.push_back({slots.back(), ids[i] - first_id_, masses[i]});
  }
  if (!changes.empty()) journal_->SetMasses(name(), std::move(changes));
  if (masses_) SetMasses(slots, std::span(masses).first(slots.size()));
  return ids.size() - slots.size();
}

void Replay::Clear() {
  columns_.clear();
  masses_.reset();
  charge_.Set(0);
}

absl::StatusOr<uint64_t> Replay::CountRowsLocked(const Layout& sent) const {
  GW_RETURN_IF_ERROR(StatusLocked());
  GW_ASSIGN_OR_RETURN(const Layout row, RowOf(sent));
  GW_RETURN_IF_ERROR(columns_.empty() ? BytesToHold(row).status() : CheckColumns(row));
  const uint64_t rows = sent[0].spec.shape[0];
  if (rows <= kMaxRows) return rows;
  return Error(Reason::kLimitExceeded, "the Put has ", rows, " rows: send at most ", kMaxRows,
               " at a time");
}

absl::Status Replay::CheckColumns(const Layout& row) const {
  const auto refuse = [&](const auto&... difference) {
    return Error(Reason::kTensorMismatch, difference...,
                 ". The first Put fixed the columns of replay ", Quoted(name()),
                 ": send the same, or use another replay");
  };
  for (const Layout::Entry& entry : row) {
    const TensorSpec& spec = entry.spec;
    const std::optional<uint32_t> column = row_.Find(spec.name);
    if (!column)
      return refuse("there is no column ", Quoted(spec.name), row_.SuggestName(spec.name));
    const TensorSpec& held = row_[*column].spec;
    if (held.dtype != spec.dtype || held.shape != spec.shape) {
      return refuse("a row of column ", Quoted(spec.name), " is ", FormatType(held), ", not ",
                    FormatType(spec));
    }
  }
  for (const Layout::Entry& column : row_) {
    if (!row.Find(column.spec.name))
      return refuse("the Put lacks column ", Quoted(column.spec.name));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Replay::BytesToHold(const Layout& row) const {
  const uint64_t capacity = settings().capacity;
  const uint64_t max_bytes = settings().max_bytes > 0 ? settings().max_bytes : kMaxBundleBytes;
  const bool within_own = row.plain_bytes() <= max_bytes / capacity;
  const uint64_t bytes = row.plain_bytes() * capacity + row.footprint() +
                         (alpha() > 0 ? SumTree::BytesFor(capacity) : 0);
  if (within_own && bytes <= memory_.limit()) return bytes;
  const bool own = !within_own && settings().max_bytes > 0;
  return Error(Reason::kTooLarge, capacity, " rows of ", FormatBytes(row.plain_bytes()),
               " can never fit replay ", Quoted(name()), ": lower its capacity, or raise ",
               own ? "its max_bytes of " : "the server's --table-memory of ",
               FormatBytes(own ? max_bytes : memory_.limit()));
}

absl::Status Replay::FixColumns(const Layout& sent, bool restoring) {
  GW_ASSIGN_OR_RETURN(Layout row, RowOf(sent));
  GW_ASSIGN_OR_RETURN(const uint64_t bytes, BytesToHold(row));
  // A queue that was restored first may hold fields that stages added beyond the tables' share.
  const auto shortage = restoring ? charge_.SetWithHeadroom(bytes) : charge_.Set(bytes);
  if (shortage != TableMemory::Shortage::kNone) {
    const bool share = shortage == TableMemory::Shortage::kShare;
    return Error(share ? Reason::kTableFull : Reason::kMemoryFull, "replay ", Quoted(name()),
                 " needs ", FormatBytes(bytes),
                 " for its whole capacity, and that much memory is not available: ",
                 share ? "delete a table, or raise the server's --table-memory"
                       : "delete a model, or raise the server's --memory-limit");
  }
  std::vector<Buffer> columns;
  columns.reserve(row.size());
  for (const Layout::Entry& column : row) {
    columns.push_back(memory_.pool().Allocate(column.plain_bytes() * settings().capacity));
  }
  if (alpha() > 0) masses_ = std::make_unique<SumTree>(settings().capacity, memory_.pool());
  columns_ = std::move(columns);
  row_ = std::move(row);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<double>> Replay::MassesOf(std::span<const double> priorities,
                                                     uint64_t rows) const {
  if (priorities.size() != rows) {
    return Error(Reason::kInvalidRequest, "there are ", priorities.size(), " priorities for ", rows,
                 " rows: send one for each");
  }
  std::vector<double> masses;
  masses.reserve(rows);
  for (const double priority : priorities) {
    masses.push_back(std::pow(priority, alpha()));
    if (std::isfinite(priority) && priority >= 0 && masses.back() <= kMaxMass) continue;
    return Error(Reason::kInvalidRequest, "priority ", masses.size() - 1, " is ", priority,
                 ": it must be finite and not negative, and priority^alpha at most ", kMaxMass);
  }
  return masses;
}

void Replay::SetMasses(std::span<const uint64_t> slots, std::span<const double> masses) {
  masses_->Set(slots, masses);
  for (const double mass : masses) highest_mass_ = std::max(highest_mass_, mass);
}

}  // namespace gradwire::server
