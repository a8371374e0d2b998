#include "server/storage/checkpoint_weights.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_format.h"
#include "common/base/limits.h"
#include "common/codec/checksum.h"
#include "server/reduce/tensor_list.h"

namespace gradwire::server {
namespace {

// Most changed tensors differ within this many bytes, and so need not be read to the end.
constexpr size_t kHeadBytes = 4 * kKiB;
// One file is easier to use than several, so a checkpoint has several only if that saves this many
// bytes, and this fraction of the model.
constexpr uint64_t kLeastSavedBytes = 128 * kKiB;
constexpr uint64_t kModelBytesPerSavedByte = 8;
constexpr size_t kMaxWeightsFiles = 64;

uint64_t ChecksumOfSpecs(const TensorList& weights) {
  uint64_t checksum = 0;
  for (size_t i = 0; i < weights.size; ++i) {
    const TensorSpec spec = weights.spec(i);
    const TensorPart part = spec.part.value_or(TensorPart());
    checksum = absl::HashOf(checksum, spec.name, spec.dtype, spec.shape, spec.alias_of,
                            spec.is_buffer, spec.part.has_value(), part.shape, part.first_element);
  }
  return checksum;
}

uint64_t StoredBytes(const TensorSpec& spec) {
  return spec.alias_of.empty() ? PlainBytes(spec) : 0;
}

uint64_t ChecksumOfHead(std::span<const std::byte> piece) {
  return ChecksumOf(piece.first(std::min(kHeadBytes, piece.size())));
}

bool IsStored(const TensorList& weights, size_t index, uint64_t size,
              const StoredWeights::StoredTensor& stored, std::vector<std::byte>& scratch) {
  const auto read = [&](uint64_t offset, size_t most) {
    const std::span piece = std::span(scratch).first(std::min<uint64_t>(most, size - offset));
    weights.read(index, offset, piece.size(), piece.data());
    return piece;
  };
  if (ChecksumOfHead(read(0, kHeadBytes)) != stored.head) return false;
  uint64_t checksum = 0;
  for (uint64_t offset = 0; offset < size; offset += kFilePieceBytes)
    checksum = ChecksumOf(read(offset, kFilePieceBytes), checksum);
  return checksum == stored.checksum;
}

}  // namespace

std::string WeightsFileName(size_t index, size_t count) {
  return count == 1 ? "weights.safetensors" : absl::StrFormat("weights-%02d.safetensors", index);
}

WeightsPlan PlanWhole(const TensorList& weights) {
  WeightsPlan plan{.written = std::vector<size_t>(weights.size)};
  std::iota(plan.written.begin(), plan.written.end(), 0);
  plan.result.specs_checksum = ChecksumOfSpecs(weights);
  plan.result.tensors.resize(weights.size);
  return plan;
}

std::optional<WeightsPlan> PlanReuse(const TensorList& weights, const Metadata& metadata,
                                     const StoredWeights& earlier) {
  if (earlier.folder.empty() || earlier.tensors.size() != weights.size ||
      earlier.specs_checksum != ChecksumOfSpecs(weights)) {
    return std::nullopt;
  }
  WeightsPlan plan{.result = {.specs_checksum = earlier.specs_checksum,
                              .tensors = earlier.tensors,
                              .reuses = earlier.reuses + 1}};
  // The first file is always needed, because it has the specs.
  std::vector<bool> needed = {true};
  needed.resize(earlier.files.size());
  std::vector<std::byte> scratch(kFilePieceBytes);
  uint64_t total = 0;
  uint64_t saved = 0;
  for (size_t i = 0; i < weights.size; ++i) {
    const uint64_t size = StoredBytes(weights.spec(i));
    total += size;
    if (size == 0 || IsStored(weights, i, size, earlier.tensors[i], scratch)) {
      needed[earlier.tensors[i].file] = true;
      saved += size;
    } else {
      plan.written.push_back(i);
    }
  }
  uint64_t on_disk = total - saved;
  std::vector<size_t> renumbered(needed.size());
  for (size_t file = 0; file < needed.size(); ++file) {
    if (!needed[file]) continue;
    renumbered[file] = plan.kept.size();
    plan.kept.push_back(file);
    plan.result.files.push_back(earlier.files[file]);
    on_disk += earlier.files[file].tensor_bytes;
  }
  if (saved < std::max(kLeastSavedBytes, total / kModelBytesPerSavedByte) || on_disk > 2 * total ||
      plan.kept.size() >= kMaxWeightsFiles) {
    return std::nullopt;
  }
  for (StoredWeights::StoredTensor& tensor : plan.result.tensors)
    tensor.file = renumbered[tensor.file];
  for (const size_t i : plan.written) plan.result.tensors[i] = {.file = plan.kept.size()};
  plan.adds_file = !plan.written.empty() || !needed.back() || metadata != earlier.metadata;
  return plan;
}

TensorList TensorsToWrite(TensorList weights, WeightsPlan& plan) {
  StoredWeights::StoredFile& file = plan.result.files.emplace_back();
  for (const size_t i : plan.written) file.tensor_bytes += StoredBytes(weights.spec(i));
  return {plan.written.size(),
          [&plan, spec = std::move(weights.spec)](size_t i) { return spec(plan.written[i]); },
          [&plan, read = std::move(weights.read)](size_t i, uint64_t offset, size_t size,
                                                  std::byte* to) {
            read(plan.written[i], offset, size, to);
            StoredWeights::StoredTensor& stored = plan.result.tensors[plan.written[i]];
            if (offset == 0) stored.head = ChecksumOfHead({to, size});
            stored.checksum = ChecksumOf({to, size}, stored.checksum);
          }};
}

absl::StatusOr<TensorList> Overlay(std::vector<TensorList> files) {
  TensorList whole = files.at(0);
  if (files.size() == 1) return whole;
  // For each tensor, its file and its index there.
  using Place = std::pair<size_t, size_t>;
  absl::flat_hash_map<std::string, Place> replaced;
  for (size_t file = 1; file < files.size(); ++file) {
    for (size_t i = 0; i < files[file].size; ++i) replaced[files[file].spec(i).name] = {file, i};
  }
  std::vector<Place> places;
  bool fits = true;
  for (size_t i = 0; i < whole.size; ++i) {
    const TensorSpec spec = whole.spec(i);
    const auto found = replaced.extract(spec.name);
    const auto [file, index] = places.emplace_back(found ? found.mapped() : Place(0, i));
    fits &= file == 0 || files[file].spec(index) == spec;
  }
  if (!fits || !replaced.empty())
    return absl::DataLossError("a checkpoint's files of weights do not fit each other");
  whole.read = [files = std::move(files), places = std::move(places)](size_t i, auto... range) {
    files[places[i].first].read(places[i].second, range...);
  };
  return whole;
}

}  // namespace gradwire::server
