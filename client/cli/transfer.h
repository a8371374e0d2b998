// What `gradwire push` and `pull` share.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "client/cli/mapped_file.h"
#include "gradwire/client.h"

namespace gradwire::cli {

using std::filesystem::path;
using Files = std::vector<std::unique_ptr<MappedFile>>;

inline constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

absl::Status About(const path& file, std::string_view fault);
// Draws a bar on a terminal, and keeps the files from piling up in memory.
Progress Follow(const Files& files);
void Report(std::string_view verb, const ModelInfo& model);

}  // namespace gradwire::cli
