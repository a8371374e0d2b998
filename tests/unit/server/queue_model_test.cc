// Compares a queue, under seeded random use, with a model that keeps everything in one plain list.
#include <algorithm>
#include <list>
#include <random>

#include "common/base/limits.h"
#include "tests/unit/server/queue_fixture.h"

namespace gradwire::server {
namespace {

class QueueModelTest : public QueueTest, public testing::WithParamInterface<int> {
 protected:
  static constexpr uint64_t kCapacity = 14;

  struct ModelItem {
    uint64_t id;
    uint64_t version;
    Fields fields;
    Fields pending;
    uint64_t bytes = 0;
    uint64_t pending_bytes = 0;
    bool settled = false;
  };
  struct ModelLoan {
    DrainFilter filter;
    std::unique_ptr<QueueConsumer> consumer;
    bool is_stage() const { return !filter.fields.lacking.empty(); }
  };
  struct ModelEntry {
    std::string group;
    uint64_t size;
    std::vector<ModelItem> items;
    Time last_put;
    const ModelLoan* loan = nullptr;
    bool released = false;
    bool aside = false;
    uint32_t failures = 0;
    uint32_t deliveries = 0;
    // The id of the last item that had been put when a stage last added to this entry.
    uint64_t staged_after = 0;

    auto seniority() const {
      return staged_after > 0 ? std::pair(staged_after, items[0].id) : std::pair(items[0].id, 0UL);
    }
    bool complete() const { return items.size() == size; }
    bool suspect() const { return !aside && failures + 1 >= kMaxFailedDeliveries; }
    bool Has(const std::vector<std::string>& names) const {
      for (const ModelItem& item : items)
        for (const std::string& name : names)
          if (!item.fields.contains(name)) return false;
      return true;
    }
  };

  bool drops_oldest() const { return GetParam() % 2 == 1; }
  bool durable() const { return GetParam() % 4 >= 2; }
  uint64_t Below(uint64_t bound) { return random_() % bound; }
  // Returns each of three names with a chance of one in `odds`.
  std::vector<std::string> SomeNames(uint64_t odds) {
    std::vector<std::string> names;
    for (const char* name : {"a", "b", "c"})
      if (Below(odds) == 0) names.emplace_back(name);
    return names;
  }
  Fields FieldsCalled(const std::vector<std::string>& names) {
    Fields fields;
    for (const std::string& name : names) fields[name] = static_cast<uint8_t>(Below(256));
    return fields;
  }
  template <typename Count>
  uint64_t Sum(const Count& count) const {
    uint64_t sum = 0;
    for (const ModelEntry& entry : model_) sum += count(entry);
    return sum;
  }
  void Erase(const ModelEntry& gone, uint64_t& counter) {
    counter += gone.items.size();
    model_.remove_if([&](const ModelEntry& entry) { return &entry == &gone; });
  }

  void PutOne() {
    const uint64_t number = Below(5);
    const std::string group = number == 0 ? "" : absl::StrCat("g", number);
    const uint64_t size = std::max<uint64_t>(number, 1);
    const uint64_t version = version_ - Below(2);
    const Fields fields = FieldsCalled(SomeNames(2));
    const auto result = Put({.produced_by = Version{version}, .group = group, .group_size = number},
                            BundleOf(fields));
    auto own = std::ranges::find_if(
        model_, [&](const ModelEntry& entry) { return entry.group == group && !entry.complete(); });
    const uint64_t places = Sum([](const ModelEntry& entry) {
      return entry.aside || (entry.loan != nullptr && !entry.loan->is_stage()) ? 0 : entry.size;
    });
    if (!drops_oldest() && own == model_.end() && places + size > kCapacity) {
      EXPECT_EQ(ReasonOf(result.status()), Reason::kTableFull);
      ++refused_;
      return;
    }
    ASSERT_EQ(result.status(), absl::OkStatus());
    last_id_ = result->first_id;
    ++counts_.added;
    if (const auto late = awaited_.find(group); late != awaited_.end()) {
      ++counts_.dropped_overflow;
      late->second.last_put = time_;
      if (--late->second.items == 0) awaited_.erase(late);
      return;
    }
    if (own == model_.end()) own = model_.insert(own, {group, size});
    own->items.push_back({result->first_id, version, fields, {}, fields.size()});
    own->last_put = time_;
    const auto droppable = [](const ModelEntry& entry) {
      return entry.aside || entry.loan != nullptr ? 0 : entry.items.size();
    };
    while (drops_oldest() && Sum(droppable) > kCapacity) {
      const ModelEntry& victim = *std::ranges::min_element(model_, {}, [&](const auto& entry) {
        return std::pair(droppable(entry) == 0 || &entry == &*own, entry.seniority());
      });
      if (!victim.complete())
        awaited_[victim.group] = {victim.size - victim.items.size(), victim.last_put};
      Erase(victim, counts_.dropped_overflow);
    }
  }

  // Returns the entries that `filter` could take, in its order.
  std::vector<ModelEntry*> Matching(const DrainFilter& filter, bool newest_first) {
    std::vector<ModelEntry*> found;
    for (ModelEntry& entry : model_) {
      if (entry.complete() && entry.loan == nullptr && entry.aside == filter.set_aside &&
          entry.Has(filter.fields.having) &&
          (filter.fields.lacking.empty() || !entry.Has(filter.fields.lacking))) {
        found.push_back(&entry);
      }
    }
    if (newest_first) std::ranges::reverse(found);
    return found;
  }
  void DropStale(const DrainFilter& filter, bool newest_first, uint64_t enough) {
    uint64_t fresh = 0;
    for (const ModelEntry* entry : Matching(filter, newest_first)) {
      if (fresh >= enough) break;
      if (std::ranges::min(entry->items, {}, &ModelItem::version).version < version_) {
        Erase(*entry, counts_.dropped_stale);
      } else {
        fresh += entry->size;
      }
    }
  }

  void DrainSome() {
    DrainFilter filter{
        .max_items = Below(7), .set_aside = Below(8) == 0, .newest_first = Below(3) == 0};
    filter.fields = {SomeNames(6), SomeNames(4)};
    const uint64_t most = filter.max_items > 0 ? filter.max_items : UINT64_MAX;
    if (!filter.set_aside && Below(8) == 0) {
      filter.not_older_than = Version{version_};
      DropStale(filter, false, 1);
      DropStale(filter, filter.newest_first, most);
    }
    const ModelLoan& loan = loans_.emplace_back(filter, Drain(filter));
    std::vector<ModelEntry*> taken;
    uint64_t count = 0;
    for (ModelEntry* entry : Matching(filter, filter.newest_first)) {
      count += entry->size;
      if (!taken.empty() && (count > most || taken[0]->suspect() || entry->suspect())) break;
      taken.push_back(entry);
    }
    ASSERT_EQ(loan.consumer->entries().size(), taken.size());
    for (size_t i = 0; i < taken.size(); ++i) {
      taken[i]->loan = &loan;
      ++taken[i]->deliveries;
      const std::vector<QueueItem>& items = loan.consumer->entries()[i].items;
      ASSERT_EQ(items.size(), taken[i]->size);
      for (size_t j = 0; j < items.size(); ++j) {
        EXPECT_EQ(items[j].info.id, taken[i]->items[j].id);
        EXPECT_EQ(items[j].info.group, taken[i]->group);
        EXPECT_EQ(items[j].info.deliveries, taken[i]->deliveries);
        EXPECT_EQ(FieldsOf(items[j]), taken[i]->items[j].fields);
      }
    }
    if (taken.empty()) loans_.pop_back();
  }

  void EndLoan(ModelEntry& entry, bool commit) const {
    for (ModelItem& item : entry.items) {
      if (commit) {
        for (const auto& [name, value] : item.pending) item.fields[name] = value;
        item.bytes += item.pending_bytes;
      }
      item = {item.id, item.version, item.fields, {}, item.bytes};
    }
    entry.loan = nullptr;
    entry.released = false;
    if (!commit) return;
    entry.aside = false;
    entry.staged_after = last_id_;
    entry.failures = entry.deliveries = 0;
  }

  // Works on one item of a loan: perhaps adds fields, and then acknowledges or releases it.
  void WorkOnOne() {
    std::vector<std::pair<ModelEntry*, ModelItem*>> open;
    for (ModelEntry& entry : model_)
      for (ModelItem& item : entry.items)
        if (entry.loan != nullptr && !item.settled) open.emplace_back(&entry, &item);
    if (open.empty()) return;
    const auto [entry, item] = open[Below(open.size())];
    const ModelLoan& loan = *entry->loan;
    const std::vector<std::string>& lacking = loan.filter.fields.lacking;
    for (uint64_t left = loan.is_stage() ? 1 + Below(2) : 0; left > 0; --left) {
      const Fields fields = FieldsCalled(Below(5) == 0 ? SomeNames(2) : lacking);
      ASSERT_TRUE(Add(*loan.consumer, item->id, BundleOf(fields)).ok());
      for (const auto& [name, value] : fields) item->pending[name] = value;
      item->pending_bytes += fields.size();
    }
    const bool release = Below(10) == 0;
    const bool done = std::ranges::all_of(lacking, [&](const std::string& name) {
      return item->fields.contains(name) || item->pending.contains(name);
    });
    const std::span<const uint64_t> id(&item->id, 1);
    item->settled = release || done;
    ASSERT_EQ((release ? loan.consumer->Settle({}, id) : loan.consumer->Settle(id, {})).ok(),
              item->settled);
    entry->released |= release;
    if (!std::ranges::all_of(entry->items, &ModelItem::settled)) return;
    if (entry->released || loan.is_stage()) {
      committed_ += entry->released ? 0 : 1;
      EndLoan(*entry, /*commit=*/!entry->released);
    } else {
      Erase(*entry, counts_.removed);
    }
  }

  void KillOldestConsumer() {
    if (loans_.empty()) return;
    for (ModelEntry& entry : model_) {
      if (entry.loan != &loans_.front()) continue;
      entry.aside |= ++entry.failures >= kMaxFailedDeliveries;
      EndLoan(entry, /*commit=*/false);
    }
    loans_.pop_front();
  }

  void PassTime() {
    Pass(Seconds(static_cast<double>(Below(6))));
    version_ += Below(2);
    std::erase_if(awaited_,
                  [&](const auto& each) { return time_ - each.second.last_put >= kTimeout; });
    for (auto next = model_.begin(); next != model_.end();) {
      const ModelEntry& entry = *next++;
      if (!entry.complete() && time_ - entry.last_put >= kTimeout)
        Erase(entry, counts_.dropped_expired);
    }
  }

  void RestartBoth() {
    while (!loans_.empty()) KillOldestConsumer();
    const uint64_t memory = tables_->memory().used();
    Restart();
    EXPECT_EQ(tables_->memory().used(), memory);
    for (ModelEntry& entry : model_) {
      entry.failures = entry.deliveries = 0;
      entry.last_put = time_;
      entry.staged_after = 0;
    }
    awaited_.clear();
  }

  void CompareCounts() {
    const TableInfo info = queue_->info();
    for (const auto count : {&TableInfo::added, &TableInfo::removed, &TableInfo::dropped_overflow,
                             &TableInfo::dropped_stale, &TableInfo::dropped_expired}) {
      EXPECT_EQ(info.*count, counts_.*count);
    }
    EXPECT_EQ(info.added, info.size + info.removed + info.dropped);
    TableInfo held;
    for (const ModelEntry& entry : model_) {
      held.size += entry.items.size();
      held.lent += entry.loan != nullptr ? entry.size : 0;
      held.set_aside += entry.aside && entry.loan == nullptr ? entry.size : 0;
      held.incomplete += entry.complete() ? 0 : entry.items.size();
      for (const ModelItem& item : entry.items) held.size_bytes += item.bytes;
    }
    for (const auto count : {&TableInfo::size, &TableInfo::size_bytes, &TableInfo::lent,
                             &TableInfo::set_aside, &TableInfo::incomplete}) {
      EXPECT_EQ(info.*count, held.*count);
    }
    most_aside_ = std::max(most_aside_, info.set_aside);
  }

  std::mt19937 random_{static_cast<uint32_t>(GetParam())};
  // In the order of the entries' first items.
  std::list<ModelEntry> model_;
  std::list<ModelLoan> loans_;
  // What each group lacked when it was dropped to make room.
  struct Awaited {
    uint64_t items;
    Time last_put;
  };
  std::map<std::string, Awaited> awaited_;
  uint64_t last_id_ = 0;
  TableInfo counts_;
  uint64_t version_ = 1;
  // These show that the run has reached the rarer cases.
  uint64_t refused_ = 0;
  uint64_t committed_ = 0;
  uint64_t most_aside_ = 0;
};

TEST_P(QueueModelTest, RandomUseEqualsTheModel) {
  Open(kCapacity, drops_oldest(), 0, durable());
  for (int step = 1; step <= 20'000 && !HasFailure(); ++step) {
    SCOPED_TRACE(step);
    // In every third stretch, consumers die before they get much done.
    const bool deadly = step / 500 % 3 == 2;
    const uint64_t action = Below(100);
    if (action < (deadly ? 10 : 35)) {
      PutOne();
    } else if (action < 50) {
      DrainSome();
    } else if (action < (deadly ? 53 : 92)) {
      WorkOnOne();
    } else if (action < 97) {
      KillOldestConsumer();
    } else {
      PassTime();
    }
    if (durable() && step % 3300 == 0) RestartBoth();
    CompareCounts();
  }
  for (const uint64_t count : {counts_.removed, counts_.dropped_stale, counts_.dropped_expired,
                               counts_.dropped_overflow + refused_, committed_, most_aside_}) {
    EXPECT_GT(count, 0);
  }
  ASSERT_TRUE(tables_->Delete("q").ok());
  loans_.clear();
  EXPECT_EQ(tables_->memory().used(), 0);
}

INSTANTIATE_TEST_SUITE_P(Seeds, QueueModelTest, testing::Range(0, 8));

}  // namespace
}  // namespace gradwire::server
