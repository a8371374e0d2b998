#include "server/reduce/round/history.h"

#include <algorithm>

#include "common/base/limits.h"

namespace gradwire::server {
namespace {

// Estimates the record's size in memory, which is larger than its size on the wire.
size_t SizeOf(const RoundRecord& record) {
  size_t bytes = sizeof record;
  for (const auto* names : {&record.workers, &record.partial_workers, &record.outliers}) {
    for (const std::string& worker : *names) bytes += sizeof(std::string) + worker.size();
  }
  bytes += (record.weights.capacity() + record.norms.capacity()) * sizeof(double);
  for (const auto& [name, value] : record.metrics) bytes += 80 + name.size();
  return bytes;
}

}  // namespace

void History::Add(RecordPtr record) {
  {
    absl::MutexLock lock(mutex_);
    for (const auto& [name, value] : record->metrics) {
      if (latest_.metrics.size() < kMaxMetrics || latest_.metrics.contains(name))
        latest_.metrics[name] = value;
    }
    if (record->gradient_norm) latest_.gradient_norm = record->gradient_norm;
    bytes_ += SizeOf(*record);
    records_.push_back(std::move(record));
    while (records_.size() > 1 && (bytes_ > max_bytes_ || !memory_.Resize(bytes_))) {
      bytes_ -= SizeOf(*records_.front());
      records_.pop_front();
    }
  }
  added_.Raise();
}

RecordPtr History::Find(uint64_t number) const {
  absl::MutexLock lock(mutex_);
  if (records_.empty() || number < records_.front()->number || number > records_.back()->number) {
    return std::make_shared<RoundRecord>(RoundRecord{.number = number});
  }
  return records_[number - records_.front()->number];
}

std::vector<RecordPtr> History::After(uint64_t number) const {
  absl::MutexLock lock(mutex_);
  std::vector<RecordPtr> page;
  auto record = std::ranges::upper_bound(records_, number, {}, &RoundRecord::number);
  for (size_t bytes = 0; record != records_.end() && bytes < kListBytesPerMessage; ++record) {
    bytes += SizeOf(**record);
    page.push_back(*record);
  }
  return page;
}

std::vector<RecordPtr> History::All() const {
  absl::MutexLock lock(mutex_);
  return {records_.begin(), records_.end()};
}

History::Latest History::latest() const {
  absl::MutexLock lock(mutex_);
  return latest_;
}

uint64_t History::last_number() const {
  absl::MutexLock lock(mutex_);
  return records_.empty() ? 0 : records_.back()->number;
}

}  // namespace gradwire::server
