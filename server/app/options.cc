#include "server/app/options.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/limits.h"
#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/flags/flags.h"

namespace gradwire::server {
namespace {

// The default memory limit is 3/4 of the usable memory. The rest is left for LibTorch's code,
// gRPC's buffers and the system.
constexpr uint64_t kDefaultMemoryQuarters = 3;
// This flow-control window saturates a 1 Gbit/s link with a round-trip time of 40 ms.
constexpr uint64_t kDefaultWindow = uint64_t{8} << 20;
// The default window shrinks so that this many fit in the memory limit. An upload that waits for
// memory fills its window, and a small server has room for only a few large windows.
constexpr uint64_t kWindowsInMemoryLimit = 512;

}  // namespace

std::variant<Options, int> ParseOptions(int argc, char** argv) {
  Options options{.memory_limit = UsableMemory() / 4 * kDefaultMemoryQuarters,
                  .threads = UsableProcessors()};
  double idle_timeout = options.idle_timeout.count();
  double checkpoint_seconds = options.checkpoint_interval.count();
  double keepalive = options.keepalive.count();

  CLI::App app("The Gradwire parameter server.", "gradwire-server");
  app.set_version_flag("--version", GRADWIRE_RELEASE);
  app.footer(
      "A flag wins over its environment variable. Once it is listening, try `gradwire status`.");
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
  const auto not_zero = CLI::Validator(
      [](const std::string& text) { return text == "0" ? "give a number of seconds above 0" : ""; },
      "");

  add("listen", options.listen, "Where to listen; port 0 picks a free one")->type_name("HOST:PORT");
  add("device", options.device, "auto, cpu, cuda or cuda:N")
      ->type_name("DEVICE")
      ->transform([](const std::string& text) { return absl::AsciiStrToLower(text); });
  add("memory-limit", options.memory_limit,
      "Host memory for tensors, such as 8GiB or 1.5G; by default 3/4 of the container's or the "
      "machine's")
      ->type_name("SIZE")
      ->default_str("");
  add("table-memory", options.table_memory,
      "The part of the memory limit that queues and replays may fill; by default half")
      ->type_name("SIZE")
      ->default_str("");
  add("threads", options.threads, "Threads for arithmetic; by default the CPU quota")
      ->check(CLI::Range(1, 1024).description(""));
  add("max-models", options.max_models, "Refuse more models than this")->check(count);
  add("max-groups", options.max_groups, "Refuse more all-reduce groups in use than this")
      ->check(count);
  add("max-tables", options.max_tables, "Refuse more queues and replays than this")->check(count);
  add("max-streams", options.max_streams, "Refuse more open calls than this")->check(count);
  add("max-tensors", options.max_tensors, "Refuse more tensors in a model or a round than this")
      ->check(count);
  add("idle-timeout", idle_timeout, "Cut off a transfer that makes no progress for this long")
      ->type_name("SECONDS")
      ->check(not_zero);
  add("keepalive", keepalive, "Ping each client this often, and wait equally long for its answer")
      ->type_name("SECONDS")
      ->check(not_zero);

  add("stream-window", options.stream_window,
      "Bytes in flight for one upload, from 2MiB to 1GiB. On a long link, use 1.5 times the "
      "bandwidth-delay product. By default 8MiB, or 1/512 of a smaller memory limit")
      ->type_name("SIZE")
      ->default_str("")
      ->check(CLI::Range(uint64_t{kChunkBytes}, kLargestWindow).description(""));

  add("parent-pid", options.parent_pid, "Stop when this process, the server's parent, has ended")
      ->type_name("PID")
      ->default_str("")
      ->check(count);

  section = "State";
  CLI::Option* state = add("state-dir", options.state_dir,
                           "Keep checkpoints and durable tables here, and resume from them")
                           ->type_name("FOLDER");
  add("checkpoint-seconds", checkpoint_seconds,
      "Time between the checkpoints of a model that changes; 0 disables timed checkpoints")
      ->type_name("SECONDS")
      ->needs(state);
  add("checkpoint-rounds", options.checkpoint_rounds,
      "Also save a model after this many rounds; 0 disables this")
      ->check(CLI::Range(0, 1000000000).description(""))
      ->needs(state);
  add("keep-checkpoints", options.keep_checkpoints,
      "How many checkpoints of each model to keep; the older ones are spaced ever wider")
      ->check(count)
      ->needs(state);
  add("lazy-pushes", options.lazy_pushes,
      "Acknowledge a push before it is on the disk; a crash may then lose it")
      ->needs(state);

  section = "Security";
  CLI::Option* cert = add("tls-cert", options.tls_cert, "Serve TLS with this PEM certificate chain")
                          ->type_name("FILE");
  cert->needs(add("tls-key", options.tls_key, "The PEM key for --tls-cert")
                  ->type_name("FILE")
                  ->needs(cert));
  add("tls-client-ca", options.tls_client_ca, "Require client certificates that this CA signed")
      ->type_name("FILE")
      ->needs(cert);
  add("token-file", options.token_file, "Bearer tokens, one a line: TOKEN [LIMIT...]")
      ->type_name("FILE");
  add("insecure", options.insecure,
      "Allow --listen beyond loopback without both TLS and client authentication");

  section = "Watching";
  add("http-listen", options.http_listen,
      "Serve /healthz here, and also /metrics if the address is loopback")
      ->type_name("HOST:PORT");
  add("public-metrics", options.public_metrics,
      "Serve /metrics, which names models and tables, beyond loopback too");
  add("log-format", options.log_format, "The format of the log, which has one line per event")
      ->transform(CLI::IsMember({"text", "json"}, CLI::ignore_case));
  add("log-level", options.log_level, "Log this level and above")
      ->transform(CLI::IsMember({"debug", "info", "warn", "error"}, CLI::ignore_case));
  InstallValueParsers(app);
  try {
    app.parse(argc, argv);
    RefuseBadVariables(app);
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
