// Packs a group of unsigned numbers into few bits each, with a code that is fitted to the group.
// "Deltas" in docs/protocol.md has the layout.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace gradwire {

// Appends `numbers` to `out`. Their count is not written, so the reader must know it. A group of a
// few hundred numbers is best: each group costs a byte or two, and adapts to its own numbers.
void PackNumbers(std::span<const uint64_t> numbers, std::string& out);

// Fills `numbers` from the start of `in`, and removes their bytes from `in`. Returns false if `in`
// does not start with that many numbers. It takes any bytes.
bool UnpackNumbers(std::span<const std::byte>& in, std::span<uint64_t> numbers);

}  // namespace gradwire
