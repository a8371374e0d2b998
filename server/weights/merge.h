#pragma once

#include "absl/status/statusor.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// `base` with the tensors of `part` replaced in place or added at the end.
//
// A tie in `base` follows its owner to the new values. An alias that `part` sends alone is untied.
absl::StatusOr<Bundle> Merge(const Bundle& base, const Bundle& part);

// `pushed` with the buffers of `base` still marked, if it marks none, as a dict or a file cannot.
absl::StatusOr<std::shared_ptr<const Layout>> KeepBuffers(const Layout& base,
                                                          std::shared_ptr<const Layout> pushed);

}  // namespace gradwire::server
