// The input is a serialized TensorChunk. However its bytes are cut, the same tensors come out.
#include "common/wire/chunks.h"

#include <random>

#include "absl/log/check.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/tensor/bundle_reader.h"
#include "gradwire/error.h"
#include "tests/fuzz/targets.h"

namespace gradwire::fuzz {
namespace {

// Each in memory of its exact size, so that AddressSanitizer sees a byte too many.
using Tensors = std::vector<std::vector<std::byte>>;

absl::StatusOr<Tensors> Assemble(const Layout& layout, std::string_view bytes, size_t longest) {
  Tensors tensors;
  for (const Layout::Entry& entry : layout) tensors.emplace_back(entry.plain_bytes());
  std::vector<uint64_t> filled(layout.size());
  BundleReader reader(layout, [&](const Run& run) {
    CHECK_EQ(run.first_element, filled.at(run.tensor));
    filled[run.tensor] += run.elements;
    return DecodeRun(layout, run, tensors[run.tensor].data());
  });
  std::minstd_rand random(bytes.size());
  while (!bytes.empty()) {
    const std::string_view cut = bytes.substr(0, 1 + random() % longest);
    const std::vector<char> piece(cut.begin(), cut.end());
    bytes.remove_prefix(cut.size());
    GW_RETURN_IF_ERROR(
        reader.Consume(absl::MakeCordFromExternal({piece.data(), cut.size()}, [] {})));
  }
  GW_RETURN_IF_ERROR(reader.Finish());
  for (size_t i = 0; i < layout.size(); ++i) CHECK_EQ(filled[i], layout[i].own_elements());
  return tensors;
}

void CheckSpecsTravel(const Layout& layout) {
  v1::TensorChunk chunk;
  wire::SpecPacker packer(chunk);
  for (const Layout::Entry& entry : layout) {
    if (!packer.Add(entry.spec, entry.encoding)) return;
  }
  Layout again;
  CHECK_OK(wire::AddSpecs(chunk, again));
  CHECK(again == layout);
}

}  // namespace

void Chunks(std::string_view input) {
  v1::TensorChunk chunk;
  if (!chunk.ParseFromString(input)) return;
  Layout layout;
  if (const absl::Status status = wire::AddSpecs(chunk, layout); !status.ok()) {
    CHECK(ReasonOf(status)) << status;
    return;
  }
  CheckSpecsTravel(layout);
  if (layout.plain_bytes() > 64 * kKiB) return;
  std::string bytes(chunk.data());
  // A fuzzer would seldom hit on the declared length.
  if (chunk.last()) bytes.resize(layout.wire_bytes(), '<');
  const absl::StatusOr<Tensors> in_large_pieces = Assemble(layout, bytes, kChunkBytes);
  CHECK(!in_large_pieces.ok() || bytes.size() == layout.wire_bytes());
  for (const size_t longest : {bytes.size() / 32 + 3, size_t{5000}}) {
    const absl::StatusOr<Tensors> in_small_pieces = Assemble(layout, bytes, longest);
    CHECK_EQ(in_small_pieces.ok(), in_large_pieces.ok());
    CHECK(!in_small_pieces.ok() || *in_small_pieces == *in_large_pieces);
  }
}

}  // namespace gradwire::fuzz
