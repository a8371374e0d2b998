#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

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

  // Oldest first.
  std::vector<std::pair<std::string, Value>> All() const {
    std::vector<std::pair<std::string, Value>> all;
    all.reserve(order_.size());
    for (const std::string& key : order_) all.emplace_back(key, values_.at(key));
    return all;
  }

 private:
  size_t capacity_;
  absl::flat_hash_map<std::string, Value> values_;
  std::deque<std::string> order_;
};

}  // namespace gradwire::server
