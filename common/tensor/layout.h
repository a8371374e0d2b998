// Describes the tensors of a bundle, which is the ordered list of tensors that a call transfers.
// The server and the C++ client validate tensor specs by adding them to a Layout.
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

// A position in a bundle: just before element `element` of the tensor with index `tensor`.
struct Position {
  size_t tensor = 0;
  uint64_t element = 0;

  auto operator<=>(const Position&) const = default;
};

// Returns how many integers describe the spec's shapes, for estimating its size.
inline size_t DimensionsOf(const TensorSpec& spec) {
  return spec.shape.size() + (spec.part ? spec.part->shape.size() + 2 : 0) +
         (spec.sparse ? spec.sparse->shape.size() + 2 : 0);
}

// Returns the spec of the dense tensor that `spec` stands for, which is itself unless it is sparse.
TensorSpec DenseSpec(TensorSpec spec);
// Returns that tensor's number of elements. `spec` must be valid.
uint64_t DenseElements(const TensorSpec& spec);

// The validated specs of a bundle, in order, with their sizes and an index by name. Validation
// ensures that no size computed from a Layout can overflow.
class Layout {
 public:
  // One tensor of the bundle. An alias is a second name for an earlier tensor, as with tied
  // weights.
  struct Entry {
    TensorSpec spec;
    Encoding encoding = Encoding::kNone;
    uint64_t elements = 0;
    // The index of the tensor that holds the bytes. It is this entry's own index, except for an
    // alias.
    uint32_t owner = 0;

    bool is_alias() const { return !spec.alias_of.empty(); }
    bool is_sparse() const { return spec.sparse.has_value(); }
    Format format() const { return {spec.dtype, encoding}; }
    // The number of elements that are sent and stored, and their size encoded (wire) and decoded
    // (plain). All three are 0 for an alias.
    uint64_t own_elements() const { return is_alias() ? 0 : elements; }
    uint64_t wire_bytes() const { return format().Bytes(own_elements()); }
    uint64_t plain_bytes() const { return own_elements() * SizeOf(spec.dtype); }

    bool operator==(const Entry&) const = default;
  };

  // Validates `spec` and appends it. On failure the layout is unchanged. An alias of an alias is
  // rewritten to name the tensor that holds the bytes.
  absl::Status Add(TensorSpec spec, Encoding encoding = Encoding::kNone);

  size_t size() const { return entries_.size(); }
  const Entry& operator[](size_t index) const { return entries_[index]; }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

  // Returns the index of the tensor called `name`, or nullopt.
  std::optional<uint32_t> Find(std::string_view name) const;
  // Returns a suffix for an error about an unknown name, such as `; the nearest name is
  // "fc.weight"`. Returns an empty string if the layout is empty.
  std::string SuggestName(std::string_view name) const;

  bool has_sparse() const { return has_sparse_; }
  // Returns true if the tensor at `index` holds the indices of the next tensor's rows.
  bool HoldsIndices(size_t index) const;
  uint64_t wire_bytes() const { return wire_bytes_; }
  uint64_t plain_bytes() const { return plain_bytes_; }
  // Estimates the bytes of memory that one bundle's specs and per-tensor bookkeeping take.
  uint64_t footprint() const { return footprint_; }

  bool operator==(const Layout& other) const { return entries_ == other.entries_; }

 private:
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::string, uint32_t> index_;
  uint64_t wire_bytes_ = 0;
  uint64_t plain_bytes_ = 0;
  uint64_t footprint_ = 0;
  bool has_sparse_ = false;
};

}  // namespace gradwire
