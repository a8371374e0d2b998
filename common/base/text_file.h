#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire {

// A file that a person has saved, as UTF-8 with no byte order mark. `role` names it in an error.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path, std::string_view role);

}  // namespace gradwire
