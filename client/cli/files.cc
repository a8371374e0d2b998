// `gradwire push` and `pull`: models from and to safetensors files, sharded or not.
#include <unistd.h>

#include <iostream>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/mapped_file.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/text_file.h"
#include "common/safetensors/header.h"
#include "indicators/progress_bar.hpp"
#include "nlohmann/json.hpp"

namespace gradwire::cli {
namespace {

using std::filesystem::path;
using Files = std::vector<std::unique_ptr<MappedFile>>;

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
constexpr uint64_t kResidentBytes = 16 << 20;

absl::Status About(const path& file, std::string_view fault) {
  return absl::InvalidArgumentError(absl::StrCat(Quoted(file.string()), " ", fault));
}

// Draws a bar on a terminal, and keeps the files from piling up in memory.
Progress Follow(const Files& files) {
  namespace option = indicators::option;
  const auto bar = std::make_shared<indicators::ProgressBar>(
      option::BarWidth{40}, option::ShowPercentage{true}, option::Stream{std::cerr});
  return [&files, bar, shown = uint64_t{0}](uint64_t done, uint64_t total) mutable {
    if (done < total && done - shown < kResidentBytes) return;
    shown = done;
    for (const auto& file : files) file->Release();
    if (isatty(STDERR_FILENO) == 0 || total == 0) return;
    bar->set_option(option::PostfixText{FormatBytes(done) + " of " + FormatBytes(total)});
    bar->set_progress(100 * done / total);
  };
}

// In a folder: its one index, or else its one safetensors file.
absl::StatusOr<path> FindInFolder(const path& folder) {
  for (const std::string_view suffix : {kIndexSuffix, std::string_view(".safetensors")}) {
    std::vector<path> found;
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (name.ends_with(suffix) && !name.starts_with(".")) found.push_back(entry);
    }
    if (found.size() == 1) return found[0];
    if (!found.empty())
      return About(folder, "holds several safetensors files: name the one to push");
  }
  return About(folder, "holds no safetensors file: name one, or its index");
}

// Each shard, and the tensors that the index says it holds.
absl::StatusOr<std::map<path, std::set<std::string>>> ReadIndex(const path& index) try {
  GW_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(index, "the index"));
  std::map<path, std::set<std::string>> shards;
  for (const auto& [tensor, file] : nlohmann::json::parse(text).at("weight_map").get<Metadata>()) {
    if (file.empty() || file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      return About(index, "names " + Quoted(file) + ", but its shards must be files beside it");
    }
    shards[index.parent_path() / file].insert(tensor);
  }
  if (shards.empty()) return About(index, "lists no tensors");
  return shards;
} catch (const nlohmann::json::exception&) {
  return About(index,
               "is not a safetensors index, with a weight_map: name that, or a safetensors file");
}

absl::StatusOr<safetensors::Header> HeaderOf(const path& name, const MappedFile& file) {
  absl::StatusOr<safetensors::Header> header =
      safetensors::ReadHeader(file.bytes().size(), [&](size_t size) {
        return std::string(reinterpret_cast<const char*>(file.bytes().data()), size);
      });
  if (!header.ok()) return About(name, header.status().message());
  return header;
}

// The files of a pull, made once the model's tensors are known.
class Output {
 public:
  explicit Output(const FileOptions& options) : options_(options) {}

  absl::StatusOr<std::vector<MutableTensorView>> Create(const ModelInfo& model,
                                                        std::span<const TensorSpec> specs) {
    files.clear();
    const bool sharded = options_.file.ends_with(kIndexSuffix);
    const std::vector<std::vector<TensorSpec>> shards =
        Split(specs, sharded ? options_.shard_bytes : UINT64_MAX);
    const std::string stem =
        options_.file.substr(0, options_.file.size() - (sharded ? kIndexSuffix.size() : 0));
    nlohmann::json index = {{"metadata", {{"total_size", model.size_bytes}}},
                            {"weight_map", nlohmann::json::object()}};
    std::vector<MutableTensorView> targets;
    for (size_t i = 0; i < shards.size(); ++i) {
      const path name =
          sharded ? absl::StrFormat("%s-%05d-of-%05d.safetensors", stem, i + 1, shards.size())
                  : stem;
      GW_ASSIGN_OR_RETURN(const safetensors::Plan plan,
                          safetensors::PlanFile(shards[i], model.metadata));
      GW_ASSIGN_OR_RETURN(const std::span<std::byte> bytes, Add(name, plan.start, plan.file_size));
      for (const safetensors::Entry& entry : plan.entries) {
        targets.push_back({entry.spec, bytes.subspan(entry.offset, entry.size)});
        if (entry.spec.alias_of.empty()) index["weight_map"][entry.spec.name] = name.filename();
      }
    }
    if (!sharded) return targets;
    const std::string text =
        index.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    GW_RETURN_IF_ERROR(Add(options_.file, text, text.size()).status());
    return targets;
  }

  Files files;

 private:
  // A tie stays in one shard.
  static std::vector<std::vector<TensorSpec>> Split(std::span<const TensorSpec> specs,
                                                    uint64_t most) {
    std::vector<std::vector<TensorSpec>> shards(1);
    std::map<std::string_view, size_t> shard_of;
    uint64_t filled = 0;
    for (const TensorSpec& spec : specs) {
      uint64_t size = spec.alias_of.empty() ? SizeOf(spec.dtype) : 0;
      for (const uint64_t dimension : spec.shape) size *= dimension;
      if (filled > 0 && size > 0 && filled + size > most) {
        shards.emplace_back();
        filled = 0;
      }
      filled += size;
      shard_of[spec.name] = spec.alias_of.empty() ? shards.size() - 1 : shard_of.at(spec.alias_of);
      shards[shard_of[spec.name]].push_back(spec);
    }
    return shards;
  }

  absl::StatusOr<std::span<std::byte>> Add(const path& name, std::string_view start,
                                           uint64_t size) {
    GW_ASSIGN_OR_RETURN(std::unique_ptr<MappedFile> file, MappedFile::Create(name, size));
    std::ranges::copy(std::as_bytes(std::span(start)), file->bytes().begin());
    return files.emplace_back(std::move(file))->bytes();
  }

  const FileOptions& options_;
};

void Report(std::string_view verb, const ModelInfo& model) {
  std::cout << verb << " version " << model.version.number << " of " << model.name << ": "
            << model.tensor_count << " tensors, " << FormatBytes(model.size_bytes) << '\n';
}

}  // namespace

absl::Status PushFile(const Client& client, const FileOptions& options) {
  path source = options.file;
  if (std::error_code unknown; is_directory(source, unknown)) {
    GW_ASSIGN_OR_RETURN(source, FindInFolder(source));
  }
  std::map<path, std::set<std::string>> shards = {{source, {}}};
  if (absl::EndsWithIgnoreCase(source.string(), ".json")) {
    GW_ASSIGN_OR_RETURN(shards, ReadIndex(source));
  }
  Files files;
  std::vector<TensorView> tensors;
  PushOptions push{.partial = options.partial,
                   .keep_versions = options.keep_versions,
                   .progress = Follow(files)};
  for (auto& [name, listed] : shards) {
    GW_ASSIGN_OR_RETURN(std::unique_ptr<MappedFile> file, MappedFile::Open(name));
    GW_ASSIGN_OR_RETURN(safetensors::Header header, HeaderOf(name, *file));
    for (safetensors::Entry& entry : header.entries) {
      listed.erase(entry.spec.name);
      tensors.push_back({std::move(entry.spec), file->bytes().subspan(entry.offset, entry.size)});
    }
    if (!listed.empty())
      return About(name, "lacks " + Quoted(*listed.begin()) +
                             ", which the index lists: download both again");
    push.metadata.merge(header.metadata);
    files.push_back(std::move(file));
  }
  if (const absl::Status status = CheckMetadata(push.metadata); !status.ok()) {
    std::cerr << "gradwire: the file's metadata is left out, because " << status.message() << '\n';
    push.metadata.clear();
  }
  GW_ASSIGN_OR_RETURN(const PushResult result, client.Push(options.model, tensors, push));
  Report("pushed", result.model);
  return absl::OkStatus();
}

absl::Status PullFile(const Client& client, const FileOptions& options) {
  if (const std::set<path> pickles = {".pt", ".pth", ".bin", ".ckpt"};
      pickles.contains(path(options.file).extension())) {
    return About(options.file,
                 "would hold safetensors, which torch.load does not expect: name it .safetensors");
  }
  Output output(options);
  PullOptions pull{.progress = Follow(output.files)};
  if (options.version > 0) pull.version = Version{options.version};
  GW_ASSIGN_OR_RETURN(
      const std::optional<ModelInfo> model,
      client.PullTo(options.model, std::bind_front(&Output::Create, &output), pull));
  for (const auto& file : output.files) GW_RETURN_IF_ERROR(file->Commit());
  Report("pulled", model.value_or(ModelInfo()));
  return absl::OkStatus();
}

}  // namespace gradwire::cli
