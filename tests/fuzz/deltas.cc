// The input is a type, a count of elements, and a delta. The server's and the client's decoders
// must agree on it, and a delta that they take must survive being undone, merged and made again.
#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/log/check.h"
#include "common/codec/checksum.h"
#include "common/codec/delta.h"
#include "tests/fuzz/targets.h"

namespace gradwire::fuzz {

void Deltas(std::string_view input) {
  uint16_t elements = 0;
  if (input.size() < 1 + sizeof elements) return;
  const auto dtype =
      static_cast<DataType>(1 + static_cast<uint8_t>(input[0]) % internal::kDataTypes.size());
  std::memcpy(&elements, &input[1], sizeof elements);
  const ByteSpan delta = std::as_bytes(std::span(input.substr(1 + sizeof elements)));
  std::vector<std::byte> before(elements % 10000 * SizeOf(dtype));
  for (size_t i = 0; i < before.size(); ++i) before[i] = static_cast<std::byte>(i * 37);

  std::vector<std::byte> after(before.size());
  const absl::StatusOr<bool> matches = ExpandDelta(dtype, before, delta, after.data());
  const absl::StatusOr<UnpackedDelta> unpacked = UnpackedDelta::Of(dtype, before.size(), delta);
  CHECK_EQ(matches.status(), unpacked.status());
  if (!matches.ok()) return;
  const uint64_t checksum = TensorChecksum(dtype, after);
  CHECK_EQ(*matches, checksum == unpacked->checksum());

  std::vector<std::byte> patched = before;
  CHECK_EQ(unpacked->Apply(patched.data(), 0, unpacked->blocks()), checksum);
  CHECK(patched == after);
  unpacked->Revert(patched.data());
  CHECK(patched == before);

  const std::optional<std::string> made = MakeDelta(dtype, before, after);
  const std::optional<std::string> back = MakeDelta(dtype, after, before);
  if (!made || !back) return;
  CHECK(ExpandDelta(dtype, before, BytesOf(*made), patched.data()).value());
  CHECK(patched == after);
  const std::array there_and_back = {delta, BytesOf(*back)};
  CHECK(MergeDeltas(dtype, before.size(), there_and_back) ==
        EmptyDelta(TensorChecksum(dtype, before)));
}

}  // namespace gradwire::fuzz
