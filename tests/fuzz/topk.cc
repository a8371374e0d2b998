// The input is a float type, a count of elements, and a top-k tensor. The server's and the client's
// decoders must agree on it. The same bytes, taken as floats, must lose nothing when they are
// packed.
#include "common/codec/topk.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "absl/log/check.h"
#include "tests/fuzz/targets.h"

namespace gradwire::fuzz {
namespace {

void CheckPackingLosesNothing(ByteSpan bytes) {
  std::vector<float> values(bytes.size() / sizeof(float));
  if (values.empty()) return;
  std::memcpy(values.data(), bytes.data(), values.size() * sizeof(float));
  std::vector<float> residual(values.size());
  std::vector<float> sent(values.size());
  const std::string packed =
      PackTopK(DataType::kFloat32, bytes.data(), values.size(), residual.data());
  const absl::Status status = ExpandTopK(DataType::kFloat32, sent.size(), BytesOf(packed),
                                         reinterpret_cast<std::byte*>(sent.data()));
  if (!status.ok()) return;
  for (size_t i = 0; i < values.size(); ++i) CHECK_EQ(sent[i] + residual[i], values[i]);
}

}  // namespace

void TopK(std::string_view input) {
  uint16_t count = 0;
  if (input.size() < 1 + sizeof count) return;
  const auto dtype = static_cast<DataType>(1 + static_cast<uint8_t>(input[0]) % 4);
  std::memcpy(&count, &input[1], sizeof count);
  const ByteSpan packed = std::as_bytes(std::span(input.substr(1 + sizeof count)));
  CheckPackingLosesNothing(packed);

  const size_t size = SizeOf(dtype);
  std::vector<std::byte> read(count * size);
  TopKReader reader(dtype, count, packed);
  uint64_t entries = 0;
  const absl::Status status =
      reader.Read([&](std::span<const uint64_t> indices, const std::byte* values) {
        entries += indices.size();
        for (size_t i = 0; i < indices.size(); ++i)
          std::memcpy(&read.at(indices[i] * size), values + i * size, size);
      });
  CHECK_LE(entries, reader.entries());
  std::vector<std::byte> expanded(read.size(), std::byte{1});
  CHECK_EQ(ExpandTopK(dtype, count, packed, expanded.data()).ok(),
           status.ok() && std::isfinite(reader.peak()));
  if (!status.ok()) return;
  CHECK_EQ(entries, reader.entries());
  CHECK(read == expanded || std::isinf(reader.peak()));
}

}  // namespace gradwire::fuzz
