// Makes every shard leave out a contribution that has a NaN or an infinity, as one server would.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "gradwire/tensor.h"

namespace gradwire::internal {

// A shard sees only its own part of a contribution. The finite values beside a NaN are often huge,
// and would count on the other shards.
class NanSpreader {
 public:
  // Returns `tensors`. If there are several shards and a float that is not a buffer is not finite,
  // returns tensors in which all such floats are NaN. They last as long as this object.
  std::span<const TensorView> Spread(std::span<const TensorView> tensors, size_t shards);

 private:
  std::vector<std::byte> nans_;
  std::vector<TensorView> views_;
};

}  // namespace gradwire::internal
