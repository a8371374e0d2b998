#include "server/rpc/stripes.h"

namespace gradwire::server {

bool StripeSet::Open(uint32_t stripe) {
  absl::MutexLock lock(mutex_);
  if (slots_.at(stripe).state != State::kAbsent) return false;
  slots_.at(stripe).state = State::kOpen;
  changed_.Raise();
  return true;
}

void StripeSet::Close(uint32_t stripe) {
  absl::MutexLock lock(mutex_);
  slots_.at(stripe).state = State::kClosed;
  changed_.Raise();
}

void StripeSet::Fill(uint32_t stripe, absl::Cord data) {
  absl::MutexLock lock(mutex_);
  slots_.at(stripe).data = std::move(data);
  changed_.Raise();
}

void StripeSet::Empty(uint32_t stripe) {
  absl::MutexLock lock(mutex_);
  slots_.at(stripe).data.reset();
  changed_.Raise();
}

StripeSet::Slot StripeSet::slot(uint32_t stripe) const {
  absl::MutexLock lock(mutex_);
  return slots_.at(stripe);
}

StripeSet::Slots StripeSet::slots() const {
  absl::MutexLock lock(mutex_);
  return slots_;
}

void StripeSet::End() {
  absl::MutexLock lock(mutex_);
  ended_ = true;
  changed_.Raise();
}

bool StripeSet::ended() const {
  absl::MutexLock lock(mutex_);
  return ended_;
}

std::shared_ptr<StripeSet> StripeSets::Add(const std::string& key, StripeSet::Direction direction) {
  const auto set = std::make_shared<StripeSet>(direction);
  absl::MutexLock lock(mutex_);
  const bool is_new = by_key_.try_emplace(key, set).second;
  added_.Raise();
  return {set.get(), [this, key, set, is_new](StripeSet* /*set*/) {
            set->End();
            absl::MutexLock erasing(mutex_);
            if (is_new) by_key_.erase(key);
          }};
}

std::shared_ptr<StripeSet> StripeSets::Find(const std::string& key) const {
  absl::MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second;
}

std::shared_ptr<void> StripeSets::TryCountStripe() {
  absl::MutexLock lock(mutex_);
  if (free_stripes_ == 0) return nullptr;
  --free_stripes_;
  return {this, [](StripeSets* sets) {
            absl::MutexLock releasing(sets->mutex_);
            ++sets->free_stripes_;
          }};
}

}  // namespace gradwire::server
