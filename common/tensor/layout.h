#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "common/codec/format.h"
#include "gradwire/tensor.h"

namespace gradwire {

// A place in a bundle: everything before this element of this tensor.
struct Position {
  size_t tensor = 0;
  uint64_t element = 0;

  auto operator<=>(const Position&) const = default;
};

// How many numbers describe its shape and its part.
inline size_t DimensionsOf(const TensorSpec& spec) {
  return spec.shape.size() + (spec.part ? spec.part->shape.size() + 2 : 0);
}

// The checked specs of a bundle, in order. No size computed from one can overflow.
class Layout {
 public:
  struct Entry {
    TensorSpec spec;
    Encoding encoding = Encoding::kNone;
    uint64_t elements = 0;
    // The tensor that holds the bytes: this one, unless it is an alias.
    uint32_t owner = 0;

    bool is_alias() const { return !spec.alias_of.empty(); }
    Format format() const { return {spec.dtype, encoding}; }
    // What travels and what is stored. An alias has neither.
    uint64_t own_elements() const { return is_alias() ? 0 : elements; }
    uint64_t wire_bytes() const { return format().Bytes(own_elements()); }
    uint64_t plain_bytes() const { return own_elements() * SizeOf(spec.dtype); }

    bool operator==(const Entry&) const = default;
  };

  // Changes nothing when it fails. An alias of an alias becomes one of their common owner.
  absl::Status Add(TensorSpec spec, Encoding encoding = Encoding::kNone);

  size_t size() const { return entries_.size(); }
  const Entry& operator[](size_t index) const { return entries_[index]; }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  std::optional<uint32_t> Find(std::string_view name) const;
  // For an error about a name that is not here: `; the nearest name is "fc.weight"`, or nothing.
  std::string SuggestName(std::string_view name) const;

  uint64_t wire_bytes() const { return wire_bytes_; }
  uint64_t plain_bytes() const { return plain_bytes_; }
  // About what the specs and the per-tensor bookkeeping of one bundle take in memory.
  uint64_t footprint() const { return footprint_; }

  bool operator==(const Layout& other) const { return entries_ == other.entries_; }

 private:
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::string, uint32_t> index_;
  uint64_t wire_bytes_ = 0;
  uint64_t plain_bytes_ = 0;
  uint64_t footprint_ = 0;
};

}  // namespace gradwire
