#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"

namespace gradwire::server {

// Remembers the last `capacity` keys, such as request ids. The empty key is never remembered.
template <typename Value>
class Recent {
 public:
  explicit Recent(size_t capacity) : capacity_(capacity) {}

  const Value* Find(std::string_view key) const {
    const auto found = values_.find(key);
    return found == values_.end() ? nullptr : &found->second;
  }

  void Add(const std::string& key, Value value) {
    if (key.empty() || values_.contains(key)) return;
    values_[key] = std::move(value);
    order_.push_back(key);
    if (order_.size() > capacity_) {
      values_.erase(order_.front());
      order_.pop_front();
    }
  }

 private:
  size_t capacity_;
  absl::flat_hash_map<std::string, Value> values_;
  std::deque<std::string> order_;
};

}  // namespace gradwire::server
