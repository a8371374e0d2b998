// Converts between bundles and the TensorList of aggregator.h, which is how optimizer state and
// checkpoints pass tensors around.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/reduce/aggregator.h"
#include "server/reduce/environment.h"
#include "server/runtime/shared_bundle.h"
#include "server/runtime/task.h"

namespace gradwire::server {

// Returns a list that shares the bundle's memory.
TensorList ListOf(Bundle bundle);
absl::StatusOr<std::shared_ptr<const Layout>> LayoutOf(const TensorList& tensors);
// Returns the size of one tensor in bytes, without any encoding.
uint64_t PlainBytes(const TensorSpec& spec);
// Allocates a bundle if memory can be spared at once. The error calls it "a copy of `of_what`".
absl::StatusOr<Bundle> AllocateCopy(Environment& environment, std::shared_ptr<const Layout> layout,
                                    std::string_view of_what);
// Copies the tensors into such a bundle. Await it on the executor.
Task<absl::StatusOr<Bundle>> CopyOf(Environment& environment, const TensorList& tensors,
                                    std::string_view of_what);

// Copies the tensors into one block of memory, and redirects `tensors.read` to that copy. Returns
// false and leaves the list unchanged if the copy cannot be made.
Task<bool> ReadFromCopy(Environment& environment, TensorList& tensors);

}  // namespace gradwire::server
