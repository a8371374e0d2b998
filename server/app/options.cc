#include "server/app/options.h"

#include <map>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/limits.h"
#include "server/app/machine.h"

namespace gradwire::server {
namespace {

// The rest is for LibTorch's code, gRPC's buffers and the system.
constexpr double kDefaultMemoryShare = 0.75;

CLI::AsNumberWithUnit SizeWithUnit() {
  std::map<std::string, double> units = {{"b", 1}};
  double decimal = 1;
  double binary = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = decimal *= 1000;
    units[prefix + "i"] = units[prefix + "ib"] = binary *= 1024;
  }
  return CLI::AsNumberWithUnit(units);
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options{.threads = UsableProcessors()};
  double memory_limit = kDefaultMemoryShare * static_cast<double>(UsableMemory());
  double idle_timeout = options.idle_timeout.count();
  double keepalive = options.keepalive.count();

  CLI::App app("The Gradwire parameter server.", "gradwire-server");
  app.set_version_flag("--version", GRADWIRE_RELEASE);
  app.footer("A flag wins over its environment variable.");
  const auto add = [&](const std::string& name, auto& value, const std::string& help) {
    const std::string variable = absl::StrReplaceAll(absl::AsciiStrToUpper(name), {{"-", "_"}});
    return app.add_option("--" + name, value, help)
        ->envname("GRADWIRE_" + variable)
        ->capture_default_str();
  };
  const auto count = CLI::Range(1, 1000000000).description("");
  const auto seconds = CLI::Range(0.05, 1e6).description("");

  add("listen", options.listen, "Where to listen; port 0 picks a free one")->type_name("HOST:PORT");
  add("device", options.device, "auto, cpu, cuda or cuda:N")->type_name("DEVICE");
  add("memory-limit", memory_limit,
      "Host memory for tensors, such as 8GiB or 1.5G; by default 3/4 of the container's or the "
      "machine's")
      ->type_name("SIZE")
      ->default_str("")
      ->transform(SizeWithUnit().description(""))
      ->check(
          [](const std::string& bytes) {
            const double value = std::strtod(bytes.c_str(), nullptr);
            return value >= kMiB && value <= kMaxBundleBytes
                       ? ""
                       : "give a size from 1MiB to 1024TiB with its unit, such as 8GiB";
          },
          "");
  add("threads", options.threads, "Threads for arithmetic; by default the CPU quota")
      ->check(CLI::Range(1, 1024).description(""));
  add("max-models", options.max_models, "Most models")->check(count);
  add("max-groups", options.max_groups, "Most all-reduce groups in use")->check(count);
  add("max-streams", options.max_streams, "Most calls open at once")->check(count);
  add("max-tensors", options.max_tensors, "Most tensors in a model or a round")->check(count);
  add("idle-timeout", idle_timeout, "Cut off a transfer that makes no progress for this long")
      ->type_name("SECONDS")
      ->check(seconds);
  add("keepalive", keepalive, "Ping each client this often, and give it as long to answer")
      ->type_name("SECONDS")
      ->check(seconds);
  add("log-level", options.log_level, "The least that is logged")
      ->transform(CLI::IsMember({"debug", "info", "warn", "error"}, CLI::ignore_case));
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  options.memory_limit = static_cast<uint64_t>(memory_limit);
  options.idle_timeout = Seconds(idle_timeout);
  options.keepalive = Seconds(keepalive);
  return options;
}

}  // namespace gradwire::server
