#include "server/app/aggregator_loader.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/text_file.h"

namespace gradwire::server {
namespace {

// Returns what two versions of PyTorch must have in common to share a module. The releases of one
// minor version, such as 2.12.0+cpu and 2.12.1, have one ABI. A nightly build has its own.
std::string AbiOf(const std::string& version) {
  const std::string number = version.substr(0, version.find('+'));
  const bool is_release = number.find_first_not_of("0123456789.") == std::string::npos;
  return is_release ? number.substr(0, number.rfind('.')) : version;
}

std::vector<std::string> BuiltVersions(const std::filesystem::path& modules) {
  std::vector<std::string> versions;
  std::error_code no_folder;
  for (const auto& file : std::filesystem::directory_iterator(modules, no_folder)) {
    const std::string name = file.path().filename();
    std::string_view version = name;
    if (absl::ConsumePrefix(&version, "aggregator-") && absl::ConsumeSuffix(&version, ".so"))
      versions.emplace_back(version);
  }
  std::ranges::sort(versions);
  return versions;
}

absl::StatusOr<std::string> InstalledVersion(const std::filesystem::path& pytorch) {
  if (pytorch.empty()) return "";
  const std::string path = pytorch / "version.py";
  GW_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, "PyTorch's version file"));
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> parts = absl::StrSplit(line, absl::ByAnyChar("'\""));
    if (parts.size() == 3 && parts[0] == "__version__ = ") return parts[1];
  }
  return absl::FailedPreconditionError(
      absl::StrCat(Quoted(path), " names no version: install PyTorch again"));
}

// Libraries are opened globally, as if the server had been linked to them, because MKL and the
// wheel's modules look for their symbols there.
absl::StatusOr<void*> OpenLibrary(const std::filesystem::path& path, int binding,
                                  std::string_view mend) {
  if (void* library = dlopen(path.c_str(), binding | RTLD_GLOBAL)) return library;
  return absl::FailedPreconditionError(
      absl::StrCat("cannot load ", path.filename().string(), " (", dlerror(), "): ", mend));
}

// Loads the user's LibTorch, and returns the path of the module for it.
absl::StatusOr<std::filesystem::path> LoadPyTorch(const std::filesystem::path& modules,
                                                  std::span<const std::string> built) {
  const char* variable = std::getenv("GRADWIRE_PYTORCH");
  const std::filesystem::path pytorch = variable == nullptr ? "" : variable;
  GW_ASSIGN_OR_RETURN(const std::string installed, InstalledVersion(pytorch));
  GW_ASSIGN_OR_RETURN(const std::string version, ChooseModule(installed, built));
  // `import torch` loads the same two. libtorch.so brings in the GPU's library, if there is one.
  for (const char* name : {"libtorch_global_deps.so", "libtorch.so"}) {
    // conda's are links, and find what they need relative to their targets.
    std::error_code missing;
    const std::filesystem::path link = pytorch / "lib" / name;
    const std::filesystem::path target = std::filesystem::canonical(link, missing);
    GW_RETURN_IF_ERROR(
        OpenLibrary(missing ? link : target, RTLD_LAZY, "check that `import torch` works")
            .status());
  }
  return modules / absl::StrCat("aggregator-", version, ".so");
}

}  // namespace

absl::StatusOr<std::string> ChooseModule(const std::string& installed,
                                         std::span<const std::string> built) {
  std::vector<std::string> supported;
  for (const std::string& version : built) {
    supported.push_back(AbiOf(version));
    if (supported.back() == AbiOf(installed)) return version;
  }
  const std::string list = absl::StrJoin(supported, ", ");
  if (installed.empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the server needs PyTorch, and this Python has none: install one of the versions ", list));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "PyTorch ", Printable(installed), " is installed, and this server supports ", list,
      ": install one of those, or build Gradwire for yours, if it is 2.10 or newer, with `pip "
      "install .` in its checkout"));
}

absl::StatusOr<const AggregatorModule*> LoadAggregator() {
  const std::filesystem::path modules =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib/gradwire";
  std::filesystem::path path = modules / "aggregator.so";
  if (const std::vector<std::string> built = BuiltVersions(modules); !built.empty()) {
    GW_ASSIGN_OR_RETURN(path, LoadPyTorch(modules, built));
  }
  constexpr std::string_view kMend = "build or install Gradwire again";
  // Binding now finds a LibTorch that does not fit at startup, and not in the middle of a round.
  GW_ASSIGN_OR_RETURN(void* const library, OpenLibrary(path, RTLD_NOW, kMend));
  if (const void* module = dlsym(library, kAggregatorSymbol))
    return static_cast<const AggregatorModule*>(module);
  return absl::FailedPreconditionError(absl::StrCat(dlerror(), ": ", kMend));
}

}  // namespace gradwire::server
