// Decides which of a checkpoint's weights must be written, and which are already in a file of the
// checkpoint before it. docs/state-format.md describes the files.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/reduce/aggregator.h"
#include "server/storage/file_system.h"

namespace gradwire::server {

// Where a checkpoint keeps its weights. The first file has every tensor, and each later file
// replaces some of them.
struct StoredWeights {
  struct StoredFile {
    uint32_t crc32c = 0;
    uint64_t file_bytes = 0;
    uint64_t tensor_bytes = 0;
  };
  struct StoredTensor {
    // Checksums of the tensor's first bytes, and of all of them.
    uint64_t head = 0;
    uint64_t checksum = 0;
    // The last file that has the tensor.
    size_t file = 0;
  };

  // The checkpoint's folder. It is empty if there is no checkpoint, or its contents are not known.
  Path folder;
  uint64_t specs_checksum = 0;
  // The metadata of the last file.
  Metadata metadata;
  std::vector<StoredFile> files;
  std::vector<StoredTensor> tensors;
  // How many checkpoints in a row have taken over files.
  uint64_t reuses = 0;
};

// Returns the name of weights file `index` in a checkpoint that has `count` of them.
std::string WeightsFileName(size_t index, size_t count);

// How to store the weights of a new checkpoint.
struct WeightsPlan {
  // The files of the earlier checkpoint to take over, as ascending indices.
  std::vector<size_t> kept;
  // The tensors of the one new file, as ascending indices.
  std::vector<size_t> written;
  // False if the kept files are complete without a new one.
  bool adds_file = true;
  // What will then be stored. The new file and the checksums of its tensors are still missing.
  StoredWeights result;
};

// Plans to write every tensor.
WeightsPlan PlanWhole(const TensorList& weights);
// Plans to write only the tensors that differ from `earlier`. Returns nullopt if that would save
// little, or leave too many or too large files. It may throw, as TensorList::read does.
std::optional<WeightsPlan> PlanReuse(const TensorList& weights, const Metadata& metadata,
                                     const StoredWeights& earlier);

// Returns the tensors of the plan's new file. Reading each once, in order and in pieces of
// kFilePieceBytes, completes its checksums in `plan`.
TensorList TensorsToWrite(TensorList weights, WeightsPlan& plan);
// Files are processed in pieces small enough to be checksummed and written while in the CPU cache.
inline constexpr size_t kFilePieceBytes = size_t{512} * 1024;

// Returns the first of `files`, with its values replaced by those of the later ones. Fails with
// DATA_LOSS if they do not fit it.
absl::StatusOr<TensorList> Overlay(std::vector<TensorList> files);

}  // namespace gradwire::server
