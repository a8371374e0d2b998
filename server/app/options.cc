#include "server/app/options.h"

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
// It fills 1 Gbit/s at 40 ms of round trip.
constexpr uint64_t kDefaultWindow = uint64_t{8} << 20;
// An upload that waits for memory fills its window, which the limit does not count.
constexpr uint64_t kWindowsInMemoryLimit = 512;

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
  double checkpoint_seconds = options.checkpoint_interval.count();
  double keepalive = options.keepalive.count();

  CLI::App app("The Gradwire parameter server.", "gradwire-server");
  app.set_version_flag("--version", GRADWIRE_RELEASE);
  app.footer("A flag wins over its environment variable.");
  std::string section = "Serving";
  const auto add = [&]<typename Value>(const std::string& name, Value& value,
                                       const std::string& help) {
    const std::string variable = absl::StrReplaceAll(absl::AsciiStrToUpper(name), {{"-", "_"}});
    CLI::Option* option = nullptr;
    if constexpr (std::is_same_v<Value, bool>) {
      option = app.add_flag("--" + name, value, help);
    } else {
      option = app.add_option("--" + name, value, help)->capture_default_str();
    }
    return option->envname("GRADWIRE_" + variable)->group(section);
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

  add("stream-window", options.stream_window,
      "What an upload may have on its way; by default 8MiB, or 1/512 of a smaller memory limit")
      ->type_name("SIZE")
      ->default_str("")
      ->transform(CLI::Validator(ParseSize, ""));

  section = "State";
  CLI::Option* state = add("state-dir", options.state_dir,
                           "Keep checkpoints and durable tables here, and resume from them")
                           ->type_name("FOLDER");
  add("checkpoint-seconds", checkpoint_seconds,
      "Save a model that has changed this often; 0: not by time")
      ->type_name("SECONDS")
      ->check((seconds | CLI::IsMember({"0"})).description(""))
      ->needs(state);
  add("checkpoint-rounds", options.checkpoint_rounds,
      "And after this many rounds; 0: not by rounds")
      ->check(CLI::Range(0, 1000000000).description(""))
      ->needs(state);
  add("keep-checkpoints", options.keep_checkpoints, "Of each model")->check(count)->needs(state);
  add("lazy-pushes", options.lazy_pushes, "Acknowledge a push before it is on the disk")
      ->needs(state);

  section = "Security";
  CLI::Option* cert = add("tls-cert", options.tls_cert, "Serve TLS with this PEM certificate chain")
                          ->type_name("FILE");
  cert->needs(add("tls-key", options.tls_key, "Its PEM key")->type_name("FILE")->needs(cert));
  add("tls-client-ca", options.tls_client_ca, "Take only clients whose certificates this signed")
      ->type_name("FILE")
      ->needs(cert);
  add("token-file", options.token_file, "Bearer tokens, one a line: TOKEN [read-only]")
      ->type_name("FILE");
  add("insecure", options.insecure, "Allow --listen beyond loopback with neither TLS nor tokens");

  section = "Watching";
  add("http-listen", options.http_listen, "Serve /metrics and /healthz here, to anyone")
      ->type_name("HOST:PORT");
  add("log-format", options.log_format, "One line for each event")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));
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
  if (options.stream_window == 0) {
    options.stream_window = std::min(kDefaultWindow, options.memory_limit / kWindowsInMemoryLimit);
  }
  options.idle_timeout = Seconds(idle_timeout);
  options.checkpoint_interval = Seconds(checkpoint_seconds);
  options.keepalive = Seconds(keepalive);
  return options;
}

}  // namespace gradwire::server
