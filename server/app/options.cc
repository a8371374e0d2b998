#include "server/app/options.h"

#include <map>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "server/app/machine.h"

namespace gradwire::server {
namespace {

// The rest is for LibTorch's code, gRPC's buffers and the system.
constexpr uint64_t kDefaultMemoryQuarters = 3;

// Rewrites "1.5 GiB" as its bytes. CLI11's own sizes take no fractions.
std::string ParseSize(std::string& text) {
  std::map<std::string, double> units = {{"", 1}, {"b", 1}};
  double decimal = 1;
  double binary = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    units[prefix] = units[prefix + "b"] = decimal *= 1000;
    units[prefix + "i"] = units[prefix + "ib"] = binary *= 1024;
  }
  char* unit = nullptr;
  const double number = std::strtod(text.c_str(), &unit);
  const double bytes = number * units[absl::AsciiStrToLower(absl::StripAsciiWhitespace(unit))];
  if (bytes >= kMiB && bytes <= kMaxBundleBytes) {
    text = std::to_string(static_cast<uint64_t>(bytes));
    return "";
  }
  return "give a size from 1MiB to 1024TiB with its unit, such as 8GiB";
}

// CLI11's own range lets NaN through.
std::string CheckSeconds(const std::string& text) {
  const double seconds = std::strtod(text.c_str(), nullptr);
  return seconds >= 0.05 && seconds <= 1e6 ? "" : "give a number of seconds from 0.05 to 1000000";
}

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options{.memory_limit = UsableMemory() / 4 * kDefaultMemoryQuarters,
                  .threads = UsableProcessors()};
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
  const auto seconds = CLI::Validator(CheckSeconds, "");

  add("listen", options.listen, "Where to listen; port 0 picks a free one")->type_name("HOST:PORT");
  add("device", options.device, "auto, cpu, cuda or cuda:N")->type_name("DEVICE");
  add("memory-limit", options.memory_limit,
      "Host memory for tensors, such as 8GiB or 1.5G; by default 3/4 of the container's or the "
      "machine's")
      ->type_name("SIZE")
      ->default_str("")
      ->transform(CLI::Validator(ParseSize, ""));
  add("table-memory", options.table_memory,
      "The part of the memory limit that queues and replays may fill; by default half")
      ->type_name("SIZE")
      ->default_str("")
      ->transform(CLI::Validator(ParseSize, ""));
  add("threads", options.threads, "Threads for arithmetic; by default the CPU quota")
      ->check(CLI::Range(1, 1024).description(""));
  add("max-models", options.max_models, "Most models")->check(count);
  add("max-groups", options.max_groups, "Most all-reduce groups in use")->check(count);
  add("max-tables", options.max_tables, "Most queues and replays")->check(count);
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
    if (options.table_memory >= options.memory_limit) {
      throw CLI::ValidationError(
          "--table-memory",
          "it is a part of --memory-limit, so keep it below " + FormatBytes(options.memory_limit));
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error);
  }
  if (options.table_memory == 0) options.table_memory = options.memory_limit / 2;
  options.idle_timeout = Seconds(idle_timeout);
  options.keepalive = Seconds(keepalive);
  return options;
}

}  // namespace gradwire::server
