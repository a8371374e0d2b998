#include "server/runtime/shared_bundle.h"

#include <algorithm>
#include <numeric>

namespace gradwire::server {

std::shared_ptr<const Selection> SelectAll(const Layout& layout) {
  auto selection = std::make_shared<Selection>(layout.size());
  std::iota(selection->begin(), selection->end(), 0);
  return selection;
}

std::shared_ptr<SharedBundle> SharedBundle::Finished(Bundle bundle) {
  auto shared = std::make_shared<SharedBundle>(std::move(bundle));
  shared->Finish();
  return shared;
}

void SharedBundle::Advance(Position filled) {
  {
    absl::MutexLock lock(mutex_);
    filled_ = std::max(filled_, filled);
    complete_ = filled_ == end();
    if (!wanted_ || filled_ < *wanted_) return;
    wanted_.reset();
  }
  changed_.Raise();
}

void SharedBundle::Withdraw(absl::Status why) {
  {
    absl::MutexLock lock(mutex_);
    status_.Update(std::move(why));
  }
  changed_.Raise();
}

absl::StatusOr<bool> SharedBundle::Reached(Position position) {
  absl::MutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  // An empty bundle starts at its end, but is not final until its writer has called Finish.
  if (complete_ || (position <= filled_ && position != end())) return true;
  wanted_ = std::min(wanted_.value_or(position), position);
  return false;
}

absl::Status SharedBundle::status() const {
  absl::MutexLock lock(mutex_);
  return status_;
}

std::shared_ptr<ChunkSource> SharedBundle::SharedEncoding(
    const Form& form, absl::FunctionRef<std::shared_ptr<ChunkSource>()> make) {
  absl::MutexLock lock(mutex_);
  std::shared_ptr<ChunkSource>& source = encodings_[form];
  if (!source) source = make();
  return source;
}

void SharedBundle::DropEncodings() {
  Encodings dropped;
  absl::MutexLock lock(mutex_);
  dropped.swap(encodings_);
}

}  // namespace gradwire::server
