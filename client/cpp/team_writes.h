// Detects the writes to one rank's shares of a model. A team is handed its views anew with each
// call, so a share is known by its name and its memory.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/writes.h"

namespace gradwire::internal {

class TeamWrites {
 public:
  // Only the rank that `leads` sends the tensors that are not divided, so only it watches them.
  explicit TeamWrites(bool leads) : leads_(leads) {}

  // Records that the server has the values of `share`. Once a step has used a share, other memory
  // of that name, such as a copy for saving, is ignored unless it too comes `of_step`.
  void NoteCurrent(const TensorView& share, bool of_step);
  // Returns a '1' for each of `weights` that has changed since, and a '0' for each other.
  std::string Mark(std::span<const MutableTensorView> weights) const;
  // Returns this rank's share of each of `weights` that is marked in any of the ranks' `marks`.
  std::vector<Written> Capture(std::span<const MutableTensorView> weights,
                               std::span<const std::string> marks);

 private:
  struct Share {
    bool Is(std::span<const std::byte> other) const {
      return bytes.data() == other.data() && bytes.size() == other.size();
    }

    // Only its address and size are used, because the memory may be gone.
    std::span<const std::byte> bytes;
    bool is_stepped = false;
    WatchedTensor known;
  };

  bool leads_;
  absl::flat_hash_map<std::string, Share> shares_;
};

}  // namespace gradwire::internal
