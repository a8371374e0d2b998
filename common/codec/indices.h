// Packs ascending indices as the gaps between them. Indices that are spread at random over one
// place in n take about log2(n) + 1.7 bits each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace gradwire {

// Appends `indices` to `out`. They must rise strictly, and be at least `first`. Their count is not
// written. A long list may be packed in parts, each with `first` just past the part before.
void PackIndices(std::span<const uint64_t> indices, uint64_t first, std::string& out);

// Fills `indices` from the start of `in`, and removes their bytes from `in`. Returns false unless
// `in` starts with that many indices, all in [first, stop). It takes any bytes.
bool UnpackIndices(std::span<const std::byte>& in, uint64_t first, uint64_t stop,
                   std::span<uint64_t> indices);

}  // namespace gradwire
