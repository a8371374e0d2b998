#include "server/data/table_store.h"

#include <cmath>

#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

// This exceeds any real memory, yet is small enough that sizes computed from it cannot overflow.
constexpr uint64_t kMaxCapacity = uint64_t{1} << 40;

absl::Status CheckSettings(const TableSettings& settings) {
  if (settings.capacity == 0 || settings.capacity > kMaxCapacity) {
    return Error(Reason::kInvalidRequest, "the table's capacity is ", settings.capacity,
                 ": set it to the maximum number of items or rows, from 1 to ", kMaxCapacity);
  }
  const auto* queue = std::get_if<QueueSettings>(&settings.kind);
  if (queue != nullptr && queue->group_timeout <= Seconds::zero()) {
    return Error(Reason::kInvalidRequest, "group_timeout is ", queue->group_timeout.count(),
                 " s: give the time that a group may wait for its next item, or leave it unset");
  }
  const auto* replay = std::get_if<ReplaySettings>(&settings.kind);
  if (replay == nullptr || (std::isfinite(replay->alpha) && replay->alpha >= 0)) {
    return absl::OkStatus();
  }
  return Error(Reason::kInvalidRequest, "alpha is ", replay->alpha,
               ": it must be finite and not negative");
}

template <typename Kind>
absl::StatusOr<std::shared_ptr<Kind>> As(absl::StatusOr<std::shared_ptr<Table>> found,
                                         std::string_view mend) {
  GW_RETURN_IF_ERROR(found.status());
  if (auto table = std::dynamic_pointer_cast<Kind>(*found)) return table;
  return Error(Reason::kSettingsConflict, "table ", Quoted((*found)->name()), mend);
}

}  // namespace

TableStore::TableStore(MemoryBudget& budget, Limits limits, std::function<Moment()> now,
                       Journal* journal)
    : max_tables_(limits.tables),
      now_(std::move(now)),
      journal_(journal),
      memory_(budget, limits.memory) {}

absl::StatusOr<TableInfo> TableStore::Create(const std::string& name,
                                             const TableSettings& settings) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, FindOrAdd(name, settings, 0));
  if (table->settings() == settings) return table->info();
  return Error(Reason::kSettingsConflict, "table ", Quoted(name), " exists already, as ",
               FormatSettings(table->settings()), ", not ", FormatSettings(settings),
               ": use the same settings, or delete it first");
}

absl::StatusOr<std::shared_ptr<Table>> TableStore::Find(std::string_view name) const {
  GW_RETURN_IF_ERROR(CheckName("table", name));
  absl::MutexLock lock(mutex_);
  const auto found = tables_.find(name);
  if (found == tables_.end()) return TableNotFound(name);
  return found->second;
}

absl::StatusOr<std::shared_ptr<Queue>> TableStore::FindQueue(std::string_view name) const {
  return As<Queue>(Find(name), " is a replay: sample it instead");
}

absl::StatusOr<std::shared_ptr<Replay>> TableStore::FindReplay(std::string_view name) const {
  return As<Replay>(Find(name), " is a queue: drain it instead");
}

std::vector<std::shared_ptr<Table>> TableStore::List(std::string_view after) const {
  std::vector<std::shared_ptr<Table>> tables;
  absl::MutexLock lock(mutex_);
  for (auto next = tables_.upper_bound(after); next != tables_.end(); ++next) {
    tables.push_back(next->second);
  }
  return tables;
}

absl::Status TableStore::Delete(std::string_view name) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, Find(name));
  // Delete under the lock, so that the journal records the deletion before the creation of a new
  // table with this name.
  absl::MutexLock lock(mutex_);
  const auto found = tables_.find(name);
  if (found == tables_.end() || found->second != table) return TableNotFound(name);
  tables_.erase(found);
  table->Delete();
  return absl::OkStatus();
}

void TableStore::Tick() const {
  for (const std::shared_ptr<Table>& table : List()) table->Tick();
}

absl::StatusOr<std::shared_ptr<Table>> TableStore::Restore(const std::string& name,
                                                           const TableSettings& settings,
                                                           uint64_t next_id) {
  // Skip far ahead, past any ids that were handed out but not saved before a crash. This holds even
  // if the clock has gone back.
  return FindOrAdd(name, settings, next_id + (uint64_t{1} << 32));
}

absl::StatusOr<std::shared_ptr<Table>> TableStore::FindOrAdd(const std::string& name,
                                                             const TableSettings& settings,
                                                             uint64_t least_id) {
  GW_RETURN_IF_ERROR(CheckName("table", name));
  GW_RETURN_IF_ERROR(CheckSettings(settings));
  if (settings.durable && journal_ == nullptr) {
    return Error(Reason::kNoStateFolder,
                 "a durable table needs a state folder: restart the server with --state-dir "
                 "FOLDER, or leave out durable");
  }
  absl::MutexLock lock(mutex_);
  if (const auto found = tables_.find(name); found != tables_.end()) return found->second;
  if (tables_.size() >= max_tables_) {
    return Error(Reason::kLimitExceeded, "the server holds ", tables_.size(),
                 " tables: delete one, or raise its --max-tables");
  }
  const uint64_t first_id = std::max(NewFirstId(), least_id);
  Journal* journal = settings.durable ? journal_ : nullptr;
  if (std::holds_alternative<QueueSettings>(settings.kind)) {
    return tables_[name] =
               std::make_shared<Queue>(name, settings, first_id, memory_, journal, now_);
  }
  return tables_[name] = std::make_shared<Replay>(name, settings, first_id, memory_, journal);
}

// A table's ids start at the current time in nanoseconds. No table adds a row every nanosecond, so
// its ids stay behind the clock, and a table that is created later never reuses them.
uint64_t TableStore::NewFirstId() {
  const uint64_t now = std::chrono::nanoseconds(now_().wall.time_since_epoch()).count();
  return last_first_id_ = std::max(now, last_first_id_ + 1);
}

}  // namespace gradwire::server
