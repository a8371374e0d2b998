#include "server/storage/rocks_journal.h"

#include <thread>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "gradwire/error.h"
#include "server/storage/table_format.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

constexpr size_t kBatchBytes = 8 * kMiB;
constexpr absl::Duration kPauseAfterFailure = absl::Seconds(1);

rocksdb::Options DatabaseOptions() {
  rocksdb::Options options;
  options.create_if_missing = true;
  // The database is read only at startup. Tensors compress poorly and gain nothing from repeated
  // compaction, so store large values uncompressed in blob files.
  options.compression = rocksdb::kNoCompression;
  options.enable_blob_files = true;
  options.min_blob_size = 4 * kKiB;
  options.enable_blob_garbage_collection = true;
  options.write_buffer_size = 32 * kMiB;
  options.max_open_files = 256;
  options.keep_log_file_num = 2;
  options.max_log_file_size = 4 * kMiB;
  // A crash can corrupt only the end of the write-ahead log. Report any earlier damage instead of
  // skipping it.
  options.wal_recovery_mode = rocksdb::WALRecoveryMode::kTolerateCorruptedTailRecords;
  return options;
}

// Queues each change as a function that adds it to a write batch. `thread_` writes the queue.
class RocksJournal final : public RestorableJournal {
 public:
  explicit RocksJournal(Path folder) : folder_(std::move(folder)) {}
  ~RocksJournal() override {
    absl::MutexLock lock(mutex_);
    stopping_ = true;
  }

  absl::Status RestoreAll(TableStore& tables) override {
    GW_ASSIGN_OR_RETURN(const std::vector<std::string> names, FileSystem::Real().List(folder_));
    if (names.empty()) return absl::OkStatus();
    absl::MutexLock lock(database_mutex_);
    if (const rocksdb::Status status = Open(); !status.ok()) {
      return absl::DataLossError(absl::StrCat(
          "cannot open the durable tables: ", status.ToString(), ". Free space, restore ",
          folder_.string(), " from a backup, or move it away to start without them"));
    }
    rocksdb::WriteBatch leftovers;
    const absl::Status restored = table_format::RestoreAll(*database_, tables, leftovers);
    if (absl::IsDataLoss(restored)) {
      return absl::DataLossError(
          absl::StrCat(restored.message(), ". Restore ", folder_.string(),
                       " from a backup, or move it away to start without the durable tables"));
    }
    GW_RETURN_IF_ERROR(restored);
    const rocksdb::Status status = database_->Write({}, &leftovers);
    return status.ok() ? absl::OkStatus() : absl::DataLossError(status.ToString());
  }

  void Create(const std::string& table, const TableSettings& settings, uint64_t first_id) override {
    Queue([=](Batch& batch, Spill) { table_format::Create(batch, table, settings, first_id); });
  }
  void Append(const std::string& table, PutRecord record, Receipts::Entry receipt,
              uint64_t added) override {
    Queue([table, record = std::move(record), receipt = std::move(receipt), added](Batch& batch,
                                                                                   Spill spill) {
      table_format::Append(batch, table, record, receipt, added, spill);
    });
  }
  void AddFields(const std::string& table, std::vector<Addition> additions) override {
    Queue([table, additions = std::move(additions)](Batch& batch, Spill spill) {
      table_format::AddFields(batch, table, additions, spill);
    });
  }
  void Erase(const std::string& table, std::vector<Erasure> records,
             Departures departures) override {
    Queue([table, records = std::move(records), departures](Batch& batch, Spill) {
      table_format::Erase(batch, table, records, departures);
    });
  }
  void SetMasses(const std::string& table, std::vector<Mass> masses) override {
    Queue([table, masses = std::move(masses)](Batch& batch, Spill) {
      table_format::SetMasses(batch, table, masses);
    });
  }
  void ForgetReceipt(const std::string& table, uint64_t serial, uint64_t horizon) override {
    Queue([=](Batch& batch, Spill) { table_format::ForgetReceipt(batch, table, serial, horizon); });
  }

  void MarkAside(const std::string& table, uint64_t id, bool aside) override {
    Queue([=](Batch& batch, Spill) { table_format::MarkAside(batch, table, id, aside); });
  }

  void Drop(const std::string& table) override {
    Queue([=](Batch& batch, Spill) { table_format::Drop(batch, table); });
  }

  absl::Status status() const override {
    absl::MutexLock lock(mutex_);
    return status_;
  }

  Future<absl::Status> Flush() override {
    Future<absl::Status> future;
    absl::MutexLock lock(mutex_);
    waiters_.push_back(future.promise());
    return future;
  }

 private:
  using Batch = rocksdb::WriteBatch;
  // Writes the batch so far, without a sync, if it has grown large.
  using Spill = absl::FunctionRef<void()>;
  using Change = absl::AnyInvocable<void(Batch&, Spill) const>;

  void Queue(Change change) {
    absl::MutexLock lock(mutex_);
    changes_.push_back(std::move(change));
  }

  bool HasWork() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !changes_.empty() || !waiters_.empty() || !status_.ok();
  }

  // The body of `thread_`.
  void Work() {
    // After a failed write, the changes stay here and are all retried. That is safe even if some
    // reached the disk, because applying them again in order gives the same result.
    std::vector<Change> changes;
    for (bool last = false; !last;) {
      std::vector<Promise<absl::Status>> waiters;
      {
        absl::MutexLock lock(mutex_, absl::Condition(this, &RocksJournal::HasWork));
        if (!status_.ok()) mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kPauseAfterFailure);
        std::ranges::move(std::exchange(changes_, {}), std::back_inserter(changes));
        waiters.swap(waiters_);
        last = stopping_;
      }
      const absl::Status status = changes.empty() ? absl::OkStatus() : Write(changes);
      if (status.ok()) changes.clear();
      {
        absl::MutexLock lock(mutex_);
        if (status.ok() && !status_.ok()) spdlog::info("durable tables can be written again");
        if (!status.ok() && status_.ok()) spdlog::error("{}", status.message());
        status_ = status;
      }
      for (Promise<absl::Status>& waiter : waiters) waiter.Set(status);
    }
  }

  rocksdb::Status Open() ABSL_EXCLUSIVE_LOCKS_REQUIRED(database_mutex_) {
    if (database_) return rocksdb::Status::OK();
    const rocksdb::Status status = rocksdb::DB::Open(DatabaseOptions(), folder_, &database_);
    if (status.ok()) FileSystem::Real().SyncFolder(folder_.parent_path()).IgnoreError();
    return status;
  }

  absl::Status Write(const std::vector<Change>& changes) {
    absl::MutexLock lock(database_mutex_);
    rocksdb::Status status = Open();
    rocksdb::DB* database = database_.get();
    Batch batch;
    const auto write = [&](bool sync) {
      rocksdb::WriteOptions options;
      options.sync = sync;
      if (status.ok()) status = database->Write(options, &batch);
      batch.Clear();
    };
    const auto spill = [&] {
      if (batch.GetDataSize() >= kBatchBytes) write(/*sync=*/false);
    };
    for (size_t i = 0; i < changes.size() && status.ok(); ++i) {
      spill();
      changes[i](batch, spill);
    }
    write(/*sync=*/true);
    if (status.ok()) return absl::OkStatus();
    // After a failure, RocksDB refuses writes until it is reopened, which the next attempt does.
    database_.reset();
    return Error(Reason::kNotSaved, "durable tables cannot be written: ", status.ToString(),
                 ". Free space in --state-dir; the server keeps trying");
  }

  const Path folder_;
  absl::Mutex database_mutex_;
  std::unique_ptr<rocksdb::DB> database_ ABSL_GUARDED_BY(database_mutex_);
  mutable absl::Mutex mutex_;
  std::vector<Change> changes_ ABSL_GUARDED_BY(mutex_);
  std::vector<Promise<absl::Status>> waiters_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_{[this] { Work(); }};
};

}  // namespace

std::unique_ptr<RestorableJournal> NewRocksJournal(const Path& folder) {
  return std::make_unique<RocksJournal>(folder);
}

}  // namespace gradwire::server
