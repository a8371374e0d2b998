#include "server/weights/readers.h"

#include <algorithm>

#include "common/base/limits.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxReaders = 1024;
// A reader does not say that it has gone, so it is listed for this long after its last pull.
constexpr std::chrono::minutes kListReaderFor{10};
constexpr size_t kBytesPerReader = sizeof(std::string) + sizeof(ModelReader) + 2 * kMaxNameBytes;

}  // namespace

void Readers::Note(const ModelReader& reader) {
  absl::MutexLock lock(mutex_);
  readers_[reader.worker] = reader;
  while (readers_.size() > kMaxReaders || !memory_.Resize(readers_.size() * kBytesPerReader)) {
    readers_.erase(std::ranges::min_element(
        readers_, {}, [](const auto& entry) { return entry.second.pulled_at; }));
  }
}

void Readers::Forget(const std::string& worker) {
  absl::MutexLock lock(mutex_);
  if (readers_.erase(worker) > 0) memory_.Resize(readers_.size() * kBytesPerReader);
}

std::vector<ModelReader> Readers::List(std::chrono::system_clock::time_point now) const {
  std::vector<ModelReader> recent;
  absl::MutexLock lock(mutex_);
  for (const auto& [worker, reader] : readers_) {
    if (now - reader.pulled_at <= kListReaderFor) recent.push_back(reader);
  }
  return recent;
}

}  // namespace gradwire::server
