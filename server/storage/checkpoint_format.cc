#include "server/storage/checkpoint_format.h"

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/safetensors/header.h"
#include "server/reduce/sweep.h"
#include "server/storage/checkpoint_json.h"
#include "server/storage/json.h"

namespace gradwire::server {
namespace {

constexpr const char* kOptimizerFile = "optimizer.safetensors";
constexpr const char* kRoundFile = "round.safetensors";
constexpr const char* kStateFile = "state.json";
constexpr const char* kManifestFile = "manifest.json";
// Damage to a shared file would spoil every checkpoint that has it, so the file is verified again
// whenever this many have taken it over.
constexpr uint64_t kReusesPerCheck = 16;

// Writes a safetensors file, and returns its checksum. Releases the tensors before the sync, which
// may be slow.
absl::StatusOr<uint32_t> WriteTensors(FileSystem& files, const Path& path, TensorList tensors,
                                      const Metadata& metadata) {
  const safetensors::FileLayout file_layout(tensors.size, tensors.spec, metadata);
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, files.Create(path));
  absl::crc32c_t checksum{0};
  absl::Status status;
  std::string piece;
  const auto flush = [&] {
    checksum = absl::ExtendCrc32c(checksum, piece);
    if (status.ok() && !piece.empty()) status = file->Append(piece);
    piece.clear();
  };
  file_layout.WriteHeader([&](std::string_view text) {
    if (piece.append(text).size() >= kFilePieceBytes) flush();
  });
  flush();

  // FileLayout puts the widest element types first, so each tensor's bytes are aligned within
  // `piece`.
  const auto fill = [&](size_t index, uint64_t offset) {
    const size_t size = std::min(kFilePieceBytes, file_layout.size(index) - offset);
    if (piece.size() + size > kFilePieceBytes) flush();
    piece.resize(piece.size() + size);
    tensors.read(index, offset, size, reinterpret_cast<std::byte*>(&piece[piece.size() - size]));
  };
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    for (const size_t index : file_layout.order()) {
      for (uint64_t done = 0; done < file_layout.size(index) && status.ok();
           done += kFilePieceBytes)
        fill(index, done);
    }
  }));
  tensors.read = nullptr;
  flush();
  GW_RETURN_IF_ERROR(status);
  GW_RETURN_IF_ERROR(file->Sync());
  return static_cast<uint32_t>(checksum);
}

absl::Status Verify(FileSystem& files, const Path& path, uint32_t expected) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, files.Open(path));
  absl::crc32c_t checksum{0};
  std::string piece;
  for (uint64_t done = 0, size = file->size(); done < size; done += piece.size()) {
    piece.resize(std::min(kFilePieceBytes, size - done));
    GW_RETURN_IF_ERROR(file->Read(done, piece.size(), piece.data()));
    checksum = absl::ExtendCrc32c(checksum, piece);
  }
  if (static_cast<uint32_t>(checksum) == expected) return absl::OkStatus();
  return absl::DataLossError(path.string() + " does not match its checksum");
}

absl::StatusOr<TensorList> ReadTensors(FileSystem& files, const Path& path) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, files.Open(path));
  const auto read_start = [&](size_t size) -> absl::StatusOr<std::string> {
    std::string start(size, '\0');
    GW_RETURN_IF_ERROR(file->Read(0, size, start.data()));
    return start;
  };
  // Allow a larger header than other safetensors readers do, because the server must be able to
  // read back any model that it accepted.
  GW_ASSIGN_OR_RETURN(safetensors::Header header,
                      safetensors::ReadHeader(file->size(), read_start, kMaxBundleBytes));
  const auto entries = std::make_shared<std::vector<safetensors::Entry>>(std::move(header.entries));
  return TensorList{entries->size(), [entries](size_t i) { return (*entries)[i].spec; },
                    [file, entries](size_t i, uint64_t offset, size_t size, std::byte* to) {
                      const absl::Status status =
                          file->Read((*entries)[i].offset + offset, size, to);
                      if (!status.ok()) throw std::runtime_error(std::string(status.message()));
                    }};
}

// Links the files that `plan` keeps into `folder`. On failure, leaves none of them there.
absl::Status TakeOver(FileSystem& files, const Path& folder, const StoredWeights& earlier,
                      const WeightsPlan& plan) {
  const size_t count = plan.kept.size() + (plan.adds_file ? 1 : 0);
  const auto path_of = [&](size_t i) { return folder / WeightsFileName(i, count); };
  const auto link = [&](size_t i) {
    const StoredWeights::StoredFile& expected = plan.result.files[i];
    GW_RETURN_IF_ERROR(files.Link(
        earlier.folder / WeightsFileName(plan.kept[i], earlier.files.size()), path_of(i)));
    if (plan.result.reuses % kReusesPerCheck == 0)
      return Verify(files, path_of(i), expected.crc32c);
    GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, files.Open(path_of(i)));
    if (file->size() == expected.file_bytes) return absl::OkStatus();
    return absl::DataLossError(path_of(i).string() + " has changed its size");
  };
  absl::Status status;
  for (size_t i = 0; i < plan.kept.size() && status.ok(); ++i) status = link(i);
  for (size_t i = 0; i < plan.kept.size() && !status.ok(); ++i)
    files.Remove(path_of(i)).IgnoreError();
  return status;
}

absl::StatusOr<StoredWeights> WriteWeights(FileSystem& files, const Path& folder,
                                           TensorList weights, const Metadata& metadata,
                                           const StoredWeights& earlier) {
  WeightsPlan plan;
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    std::optional<WeightsPlan> reuse = PlanReuse(weights, metadata, earlier);
    // Some file systems have no hard links, and an earlier file may be damaged or gone.
    const bool reuses = reuse && TakeOver(files, folder, earlier, *reuse).ok();
    plan = reuses ? *std::move(reuse) : PlanWhole(weights);
  }));
  plan.result.metadata = metadata;
  if (!plan.adds_file) return std::move(plan.result);
  const Path path = folder / WeightsFileName(plan.kept.size(), plan.kept.size() + 1);
  GW_ASSIGN_OR_RETURN(
      const uint32_t checksum,
      WriteTensors(files, path, TensorsToWrite(std::move(weights), plan), metadata));
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, files.Open(path));
  plan.result.files.back().crc32c = checksum;
  plan.result.files.back().file_bytes = file->size();
  return std::move(plan.result);
}

// May throw, as Json does.
absl::StatusOr<TensorList> ReadWeights(FileSystem& files, const Path& folder,
                                       const Json& manifest) {
  const auto count = std::max<size_t>(manifest.value("weights_files", size_t{1}), 1);
  std::vector<TensorList> lists;
  for (size_t i = 0; i < count; ++i) {
    const std::string name = WeightsFileName(i, count);
    GW_RETURN_IF_ERROR(Verify(files, folder / name, manifest.at("crc32c").at(name)));
    GW_ASSIGN_OR_RETURN(lists.emplace_back(), ReadTensors(files, folder / name));
  }
  return Overlay(std::move(lists));
}

}  // namespace

absl::StatusOr<StoredWeights> WriteCheckpoint(FileSystem& files, const Path& folder,
                                              Checkpoint checkpoint, const StoredWeights& earlier) {
  std::map<std::string, uint32_t> checksums;
  // Write the open round and the optimizer's state first, because training may be blocked until
  // their tensors are released.
  if (checkpoint.round) {
    GW_ASSIGN_OR_RETURN(
        checksums[kRoundFile],
        WriteTensors(files, folder / kRoundFile, std::move(checkpoint.round->tensors), {}));
  }
  GW_ASSIGN_OR_RETURN(checksums[kOptimizerFile], WriteTensors(files, folder / kOptimizerFile,
                                                              std::move(checkpoint.optimizer), {}));
  Metadata metadata = checkpoint.model.info.metadata;
  metadata["format"] = "pt";
  GW_ASSIGN_OR_RETURN(
      StoredWeights stored,
      WriteWeights(files, folder, std::move(checkpoint.weights), metadata, earlier));
  const size_t count = stored.files.size();
  for (size_t i = 0; i < count; ++i) checksums[WeightsFileName(i, count)] = stored.files[i].crc32c;
  const std::string state = StateOf(checkpoint).dump();
  checksums[kStateFile] = static_cast<uint32_t>(absl::ComputeCrc32c(state));
  GW_RETURN_IF_ERROR(files.WriteAll(folder / kStateFile, state));
  Json manifest = {{"format", kStateFormat}, {"crc32c", checksums}};
  KeptCheckpoint summary = Summarize(checkpoint);
  // If the workers step, rounds close while the server's copy stays as it is. Those rounds are not
  // in the copy, so it keeps the round and the metrics of its earlier checkpoint.
  if (!earlier.folder.empty()) {
    const absl::StatusOr<KeptCheckpoint> before = ReadSummary(files, earlier.folder);
    if (before.ok() && before->model.version == summary.model.version) {
      summary.round = before->round;
      summary.metrics = before->metrics;
    }
  }
  summary.saved_at = Moment::Now().wall;
  manifest["summary"] = SummaryToJson(summary);
  if (count > 1) manifest["weights_files"] = count;
  GW_RETURN_IF_ERROR(files.WriteAll(folder / kManifestFile, manifest.dump(2)));
  return stored;
}

absl::StatusOr<Checkpoint> ReadCheckpoint(FileSystem& files, const Path& folder) try {
  GW_ASSIGN_OR_RETURN(const std::string text, files.ReadAll(folder / kManifestFile));
  const Json manifest = Json::parse(text);
  if (manifest.at("format").get<int>() > kStateFormat) {
    return absl::UnimplementedError(folder.string() +
                                    " was written in a newer format: upgrade the server");
  }
  for (const char* name : {kStateFile, kOptimizerFile}) {
    GW_RETURN_IF_ERROR(Verify(files, folder / name, manifest.at("crc32c").at(name)));
  }
  GW_ASSIGN_OR_RETURN(const std::string state, files.ReadAll(folder / kStateFile));
  Checkpoint checkpoint = CheckpointOf(Json::parse(state));
  GW_RETURN_IF_ERROR(ValidateCheckpoint(checkpoint, folder / kStateFile));
  GW_ASSIGN_OR_RETURN(checkpoint.weights, ReadWeights(files, folder, manifest));
  GW_ASSIGN_OR_RETURN(checkpoint.optimizer, ReadTensors(files, folder / kOptimizerFile));
  if (!checkpoint.round) return checkpoint;
  GW_RETURN_IF_ERROR(Verify(files, folder / kRoundFile, manifest.at("crc32c").at(kRoundFile)));
  GW_ASSIGN_OR_RETURN(checkpoint.round->tensors, ReadTensors(files, folder / kRoundFile));
  if (checkpoint.round->tensors.size != checkpoint.round->folded.size())
    return absl::DataLossError(folder.string() + " has an open round that lacks tensors");
  return checkpoint;
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("not enough memory to read " + folder.string() +
                                      ": free some memory");
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat(folder.string(), " has unreadable JSON: ", error.what()));
}

absl::StatusOr<KeptCheckpoint> ReadSummary(FileSystem& files, const Path& folder) try {
  GW_ASSIGN_OR_RETURN(const std::string text, files.ReadAll(folder / kManifestFile));
  if (const Json manifest = Json::parse(text); manifest.contains("summary"))
    return SummaryOf(manifest.at("summary"));
  // Format 1 has no summary.
  GW_ASSIGN_OR_RETURN(const std::string state, files.ReadAll(folder / kStateFile));
  return Summarize(CheckpointOf(Json::parse(state)));
} catch (const std::exception& error) {
  return absl::DataLossError(absl::StrCat(folder.string(), " has unreadable JSON: ", error.what()));
}

}  // namespace gradwire::server
