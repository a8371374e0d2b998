#include "server/weights/readers.h"

#include <algorithm>

#include "common/base/limits.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxReaders = 1024;
// A reader does not say that it has gone, so it is listed for this long after its last pull.
constexpr std::chrono::minutes kListReaderFor{10};
// A subscriber starts a pull as soon as its last one ends. After this long without one, it is gone.
constexpr std::chrono::seconds kListSubscriberFor{5};
constexpr size_t kBytesPerReader = 128 + 2 * kMaxNameBytes;

}  // namespace

bool Readers::Entry::IsSubscribed(WallTime now) const {
  return !fetches.empty() || now - fetched_at <= kListSubscriberFor;
}

void Readers::Note(const ModelReader& reader) {
  absl::MutexLock lock(mutex_);
  Entry& entry = readers_[reader.worker];
  // A subscriber's other pulls do not change the version that it uses.
  if (entry.fetches.empty()) entry.reader = reader;
  Trim();
}

void Readers::BeginFetch(const ModelReader& subscriber) {
  absl::MutexLock lock(mutex_);
  Entry& entry = readers_[subscriber.worker];
  if (entry.reader.version != subscriber.version) entry.reader = subscriber;
  entry.fetches.push_back(subscriber.version);
  Trim();
}

void Readers::EndFetch(const std::string& worker, uint64_t version, WallTime now) {
  absl::MutexLock lock(mutex_);
  const auto found = readers_.find(worker);
  if (found == readers_.end()) return;
  Entry& entry = found->second;
  const auto fetch = std::ranges::find(entry.fetches, version);
  if (fetch == entry.fetches.end()) return;
  entry.fetches.erase(fetch);
  entry.fetched_at = now;
  if (!entry.fetches.empty()) entry.reader.version = entry.fetches.back();
}

void Readers::Forget(const std::string& worker) {
  absl::MutexLock lock(mutex_);
  if (readers_.erase(worker) > 0) Trim();
}

bool Readers::Has(const std::string& worker) const {
  absl::MutexLock lock(mutex_);
  return readers_.contains(worker);
}

std::vector<ModelReader> Readers::List(WallTime now) const {
  std::vector<ModelReader> recent;
  absl::MutexLock lock(mutex_);
  for (const auto& [worker, entry] : readers_) {
    if (entry.IsSubscribed(now) || now - entry.reader.pulled_at <= kListReaderFor)
      recent.push_back(entry.reader);
  }
  return recent;
}

std::map<std::string, uint64_t> Readers::Subscribers(WallTime now) const {
  std::map<std::string, uint64_t> versions;
  absl::MutexLock lock(mutex_);
  for (const auto& [worker, entry] : readers_) {
    if (entry.IsSubscribed(now)) versions[worker] = entry.reader.version;
  }
  return versions;
}

void Readers::Trim() {
  while (readers_.size() > kMaxReaders || !memory_.Resize(readers_.size() * kBytesPerReader)) {
    readers_.erase(std::ranges::min_element(readers_, {}, [](const auto& each) {
      return std::pair(!each.second.fetches.empty(), each.second.reader.pulled_at);
    }));
  }
}

}  // namespace gradwire::server
