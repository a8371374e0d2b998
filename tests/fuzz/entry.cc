// libFuzzer's way in. It passes over arguments that start with two dashes, such as --chunks.
#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "absl/log/globals.h"
#include "tests/fuzz/targets.h"

namespace {

gradwire::fuzz::Target chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  // Protobuf logs every string that is not UTF-8.
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kFatal);
  for (const auto& [name, target] : gradwire::fuzz::TargetsByName()) {
    if (*argc > 1 && (*argv)[1] == "--" + name) chosen = target;
  }
  if (chosen != nullptr) return 0;
  std::cerr << "start with one of";
  for (const auto& [name, target] : gradwire::fuzz::TargetsByName()) std::cerr << " --" << name;
  std::cerr << "\n";
  std::exit(2);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen({reinterpret_cast<const char*>(data), size});
  return 0;
}
