// A queue with a clock that the test sets, and a real journal if it is durable.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>

#include "server/data/queue_consumer.h"
#include "server/data/queue_producer.h"
#include "server/storage/rocks_journal.h"

namespace gradwire::server {

class QueueTest : public testing::Test {
 protected:
  // Each field's name, and the value that all of its bytes have.
  using Fields = std::map<std::string, uint8_t>;

  static constexpr Seconds kTimeout{10};
  static constexpr uint64_t kTableMemory = 64 << 20;

  QueueTest() {
    std::string name = testing::TempDir() + "queue-XXXXXX";
    folder_ = mkdtemp(name.data());
  }
  ~QueueTest() override {
    Stop();
    std::filesystem::remove_all(folder_);
  }

  void Open(uint64_t capacity, bool drop_oldest = false, uint64_t max_bytes = 0,
            bool durable = false) {
    Restart();
    ASSERT_TRUE(
        tables_->Create("q", {capacity, max_bytes, QueueSettings{drop_oldest, kTimeout}, durable})
            .ok());
    queue_ = tables_->FindQueue("q").value();
  }
  void Stop() {
    queue_.reset();
    tables_.reset();
    journal_.reset();
  }
  void Restart() {
    Stop();
    journal_ = NewRocksJournal(folder_);
    tables_ = std::make_unique<TableStore>(
        memory_, TableStore::Limits{1, kTableMemory}, [this] { return Moment{time_}; },
        journal_.get());
    ASSERT_EQ(journal_->RestoreAll(*tables_), absl::OkStatus());
    queue_ = tables_->FindQueue("q").value_or(nullptr);
  }
  void Pass(Seconds time) {
    time_ = After(time_, time);
    tables_->Tick();
  }

  Bundle BundleOf(const Fields& fields, uint64_t bytes_each = 1) const {
    auto layout = std::make_shared<Layout>();
    for (const auto& [name, value] : fields)
      EXPECT_TRUE(layout->Add({name, DataType::kUInt8, {bytes_each}}).ok());
    Bundle bundle = queue_->Allocate(layout);
    size_t index = 0;
    for (const auto& [name, value] : fields)
      std::memset(bundle.tensors[index++].get(), value, bytes_each);
    return bundle;
  }
  static Fields FieldsOf(const QueueItem& item) {
    Fields fields;
    const Bundle& bundle = item.bundle->contents();
    for (size_t i = 0; i < bundle.tensors.size(); ++i) {
      const Layout::Entry& entry = (*bundle.layout)[i];
      fields[entry.spec.name] =
          static_cast<uint8_t>(bundle.tensors[entry.owner].get()[entry.elements - 1]);
    }
    return fields;
  }

  absl::StatusOr<PutResult> Put(ItemInfo item, Bundle bundle) {
    QueueProducer producer(*queue_, std::move(item), *bundle.layout);
    if (absl::Status status = producer.Admit(); !status.ok()) return status;
    return producer.Add({}, std::move(bundle));
  }
  // Puts an item of one field, "x", and returns why that failed, if it did.
  std::optional<Reason> PutInto(const std::string& group, uint64_t size, uint64_t bytes = 1) {
    return ReasonOf(
        Put({.group = group, .group_size = size}, BundleOf({{"x", 0}}, bytes)).status());
  }
  std::unique_ptr<QueueConsumer> Drain(DrainFilter filter = {}) {
    auto consumer = std::make_unique<QueueConsumer>(*queue_, std::move(filter));
    EXPECT_TRUE(consumer->Borrow(/*take_any=*/true).ok());
    return consumer;
  }
  static absl::Status Add(QueueConsumer& stage, uint64_t id, Bundle fields) {
    absl::Status status = stage.AdmitFields(id, *fields.layout, 100);
    if (status.ok()) stage.AddFields(id, std::move(fields));
    return status;
  }
  static std::vector<uint64_t> IdsOf(const QueueConsumer& consumer) {
    std::vector<uint64_t> ids;
    for (const QueueEntry& entry : consumer.entries())
      for (const QueueItem& item : entry.items) ids.push_back(item.info.id);
    return ids;
  }

  Path folder_;
  Time time_;
  MemoryBudget memory_{2 * kTableMemory};
  std::unique_ptr<RestorableJournal> journal_;
  std::unique_ptr<TableStore> tables_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace gradwire::server
