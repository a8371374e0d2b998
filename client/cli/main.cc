// The `gradwire` program. This file defines the subcommands and their flags, and dispatches to the
// functions in commands.h, client/bench and client/dashboard.
#include <functional>
#include <iostream>

#include "client/bench/bench.h"
#include "client/cli/commands.h"
#include "client/dashboard/dashboard.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/base/user_input.h"
#include "common/flags/flags.h"

namespace gradwire::cli {
namespace {

// Holds the parser and the variables that the flags are parsed into.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", GRADWIRE_RELEASE);
    app_.require_subcommand(0, 1);
    AddStatus();
    AddHistory();
    AddDashboard();
    AddFiles();
    AddAdminCommands();
    AddRecovery();
    AddBench();
    app_.footer("`gradwire COMMAND --help` explains each. Start a server with `gradwire-server`.");
    InstallValueParsers(app_);
  }

  int Run(int argc, char** argv) {
    CLI11_PARSE(app_, argc, argv);
    if (app_.get_subcommands().empty()) {
      std::cerr << app_.help();
      return 1;
    }
    if (!status_.ok()) std::cerr << "gradwire: " << status_.message() << '\n';
    return status_.ok() ? 0 : 1;
  }

 private:
  // Adds a subcommand that works on a running server. It connects and then calls `run`.
  CLI::App* Add(const std::string& name, const std::string& help,
                std::function<absl::Status(const Client&)> run) {
    return AddWithConnectionFlags(name, help, [this, run = std::move(run)] {
      const absl::StatusOr<Client> client = Connect(server_, options_);
      return client.ok() ? run(*client) : client.status();
    });
  }

  // Adds a subcommand with the flags that say how to reach a server. They are in `server_` and
  // `options_` when `run` is called.
  CLI::App* AddWithConnectionFlags(const std::string& name, const std::string& help,
                                   std::function<absl::Status()> run) {
    CLI::App* command = app_.add_subcommand(name, help);
    command
        ->add_option("--server", server_,
                     "The server's address, or the shards' addresses separated by commas")
        ->type_name("HOST:PORT")
        ->envname("GRADWIRE_SERVER")
        ->capture_default_str();
    command->add_option("--connect-timeout", connect_timeout_, "How long to wait for the server")
        ->type_name("SECONDS")
        ->capture_default_str();
    CLI::Option_group* security = command->add_option_group(
        "Security", "The token is read from GRADWIRE_TOKEN, which `ps` does not show");
    security->add_flag("--tls", use_tls_, "Use TLS, with the system's certificate authorities");
    security->add_option("--tls-ca", tls_.ca, "Use TLS, and trust this PEM file")
        ->type_name("FILE")
        ->envname("GRADWIRE_TLS_CA");
    security
        ->add_option("--client-cert", tls_.cert,
                     "This client's PEM certificate, for a server with --tls-client-ca")
        ->type_name("FILE")
        ->envname("GRADWIRE_CLIENT_CERT");
    security->add_option("--client-key", tls_.key, "The PEM key for --client-cert")
        ->type_name("FILE")
        ->envname("GRADWIRE_CLIENT_KEY");
    security->add_option("--tls-server-name", tls_.server_name,
                         "Use TLS, and expect this name in the server's certificate");
    security->add_option("--token", options_.token, "The token, in place of GRADWIRE_TOKEN");
    security->add_option("--token-file", options_.token_file, "A file that holds the token")
        ->type_name("FILE");
    return command->callback([this, run = std::move(run)] {
      if (use_tls_ || !(tls_.ca + tls_.cert + tls_.key + tls_.server_name).empty())
        options_.tls = tls_;
      options_.connect_timeout = Seconds(connect_timeout_);
      status_ = run();
    });
  }

  void AddStatus() {
    Add("status", "Show the models, groups and tables, and the server's memory",
        [this](const Client& client) { return PrintStatus(client, json_); })
        ->add_flag("--json", json_, "Print one JSON object");
  }

  void AddHistory() {
    CLI::App* command = Add("history", "Show a model's rounds", [this](const Client& client) {
      return PrintHistory(client, history_);
    });
    command->add_option("MODEL", history_.model, "The model's name")->required();
    command->add_option("--after-round", history_.after_round,
                        "Show only the rounds after this one");
    command->add_flag("-f,--follow", history_.follow,
                      "Keep running, and print each round as it closes");
    command->add_flag("--json", history_.json,
                      "Print a JSON list; with --follow, one object per line");
    command->add_flag("--csv", history_.csv, "Print CSV")->excludes("--json");
    command
        ->add_option_function<std::string>(
            "--plot", [this](const std::string& metric) { history_.plot = metric; },
            "Draw a metric; by default loss or reward")
        ->type_name("[METRIC]")
        ->expected(0, 1)
        ->excludes("--json", "--csv", "--follow");
  }

  void AddDashboard() {
    AddWithConnectionFlags("dashboard",
                           "Serve a live page of the curves, the workers and the memory",
                           [this] { return dashboard::Serve(server_, options_, port_); })
        ->add_option("--port", port_, "The page's port on 127.0.0.1; 0 picks a free one")
        ->check(CLI::Range(0, UINT16_MAX).description(""))
        ->capture_default_str();
  }

  void AddFiles() {
    CLI::App* push = Add("push", "Publish a safetensors file as a model's next version",
                         [this](const Client& client) { return PushFile(client, files_); });
    push->add_option("MODEL", files_.model, "The model's name")->required();
    push->add_option("FILE", files_.file,
                     "A .safetensors file, the index of several files, or their folder")
        ->type_name("FILE")
        ->required();
    push->add_flag("--partial", files_.partial,
                   "Keep the model's tensors that are not in the file");
    push->add_option("--keep-versions", files_.keep_versions,
                     "How many versions can be pulled; by default unchanged, or 1 for a new model");
    CLI::App* pull = Add("pull", "Write a model as a safetensors file",
                         [this](const Client& client) { return PullFile(client, files_); });
    pull->add_option("MODEL", files_.model, "The model's name")->required();
    pull->add_option("FILE", files_.file,
                     "NAME.safetensors, or NAME.safetensors.index.json for several files")
        ->type_name("FILE")
        ->required();
    pull->add_option("--version", files_.version,
                     "The number of the version to pull; by default the newest");
    pull->add_option("--max-file-size", files_.max_file_bytes,
                     "With an index, the maximum size of each file; by default 5GB")
        ->type_name("SIZE");
  }

  void AddAdminCommands() {
    Add("checkpoint", "Save a model now, on a server that has a --state-dir",
        [this](const Client& client) { return Checkpoint(client, name_); })
        ->add_option("MODEL", name_, "The model to save; by default all models");
    CLI::App* command =
        Add("delete", "Delete a model with its checkpoints, or a table",
            [this](const Client& client) { return Delete(client, name_, is_table_); });
    command->add_option("NAME", name_, "The name of the model or table")->required();
    command->add_flag("--table", is_table_, "Delete a queue or a replay instead of a model");
  }

  void AddRecovery() {
    CLI::App* evict =
        Add("evict", "Remove a worker from a model, and refuse its name from then on",
            [this](const Client& client) { return Evict(client, name_, worker_, undo_); });
    evict->add_option("MODEL", name_, "The model's name")->required();
    evict->add_option("WORKER", worker_, "The worker's name")->required();
    evict->add_flag("--undo", undo_, "Let an evicted worker in again");
    CLI::App* rollback =
        Add("rollback", "Take a model back to a checkpoint; by default the last before any outlier",
            [this](const Client& client) {
              return list_ ? PrintCheckpoints(client, name_) : Rollback(client, name_, rollback_);
            });
    rollback->add_option("MODEL", name_, "The model's name")->required();
    rollback->add_option_function<uint64_t>(
        "--steps", [this](uint64_t steps) { rollback_.steps = steps; },
        "Go to the newest checkpoint that has at most this many steps");
    rollback
        ->add_option_function<uint64_t>(
            "--version", [this](uint64_t version) { rollback_.version = version; },
            "Go to the checkpoint of this version, even if a rollback has undone it")
        ->excludes("--steps");
    rollback->add_flag("--list", list_, "List the checkpoints, and change nothing")
        ->excludes("--steps", "--version");
  }

  void AddBench() {
    CLI::App* command = app_.add_subcommand(
        "bench", "Time training, pulls, queues or replays on random data, and check the results");
    command->option_defaults()->always_capture_default();
    using Names = std::vector<std::string>;
    const Names models = {"mlp", "experts", "resnet50", "gpt2"};
    const auto choice = [&](const char* flag, std::string& value, const char* help,
                            const auto& choices) {
      command->add_option(flag, value, help)->transform(CLI::IsMember(choices, CLI::ignore_case));
    };
    choice("--model", bench_.model,
           "The model whose tensors are transferred: 0.27 MB, 1.6 MB in 10,000 tensors, 102 MB or "
           "498 MB",
           models);
    command->add_option("--workers", bench_.workers, "The number of worker processes")
        ->check(CLI::Range(size_t{1}, kMaxWorkers));
    command->add_option("--steps", bench_.steps, "The number of timed steps")
        ->check(CLI::Range(1, 1000000));
    choice("--compression", bench_.compression, "The compression for uploads and downloads",
           EncodingsByName());
    choice("--scenario", bench_.scenario,
           "Synchronous rounds; elastic rounds with a worker killed half-way; pulls alone; "
           "items through a queue; or a prioritized replay",
           Names{"train", "failover", "pull", "queue", "replay"});
    const auto size = [&](const char* flag, uint64_t& value, const char* help, uint64_t least,
                          uint64_t most) {
      return command->add_option(flag, value, help)->check(CLI::Range(least, most).description(""));
    };
    size("--item-bytes", bench_.item_bytes, "The size of each item, with --scenario queue", 1,
         1 << 30)
        ->type_name("BYTES");
    size("--rows", bench_.rows, "The number of rows, with --scenario replay", 1, 1000000000);
    size("--row-bytes", bench_.row_bytes, "The size of each row, with --scenario replay", 8,
         1 << 22)
        ->type_name("BYTES");
    command
        ->add_option("--server", bench_.server,
                     "Use this server, or these shards, instead of starting any. GRADWIRE_SERVER "
                     "is not read")
        ->type_name("HOST:PORT");
    command->add_flag("--overlap", bench_.overlap,
                      "Download the new weights while gradients are still being uploaded");
    command->add_option("--shards", bench_.shards, "The number of servers to start")
        ->check(CLI::Range(size_t{1}, kMaxShards))
        ->excludes("--server");
    command
        ->add_option("--netns-prefix", bench_.netns_prefix,
                     "Start the servers and then the workers in the network namespaces PREFIX0, "
                     "PREFIX1, ...")
        ->type_name("PREFIX")
        ->excludes("--server");
    command->add_option("--device", bench_.device, "The --device of the servers that are started")
        ->excludes("--server");
    command
        ->add_option("--memory-limit", bench_.memory_limit,
                     "The --memory-limit of the servers that are started")
        ->type_name("SIZE")
        ->excludes("--server");
    command->add_flag("--durable", bench_.durable,
                      "Use a durable table; needs a --server that has a --state-dir");
    command->add_flag("--json", json_, "Print one JSON object");
    command->callback([this] {
      const absl::StatusOr<nlohmann::ordered_json> report = bench::Run(bench_);
      status_ = report.status();
      if (report.ok()) std::cout << (json_ ? report->dump() + "\n" : bench::FormatReport(*report));
    });
    // A hidden command that prints a model's shapes, so that the systems that benchmarks/ compares
    // with Gradwire transfer exactly the same tensors.
    CLI::App* shapes = app_.add_subcommand("bench-shapes")->group("");
    shapes->add_option("MODEL", bench_.model)->check(CLI::IsMember(models));
    shapes->callback([this] { std::cout << bench::ShapesOf(bench_.model) << '\n'; });
    app_.add_subcommand("bench-worker")->group("")->callback([this] {
      status_ = bench::RunWorker();
    });
  }

  CLI::App app_{"Inspects, loads and benchmarks a Gradwire server.", "gradwire"};
  absl::Status status_;
  std::string server_ = kDefaultAddress;
  // The timeout is short, because a person at a terminal wants to learn of a wrong address quickly.
  double connect_timeout_ = 3;
  ClientOptions options_;
  bool use_tls_ = false;
  Tls tls_;
  bool json_ = false;
  std::string name_;
  bool is_table_ = false;
  std::string worker_;
  bool undo_ = false;
  bool list_ = false;
  RollbackOptions rollback_;
  uint16_t port_ = dashboard::kDefaultPort;
  FileOptions files_;
  HistoryOptions history_;
  bench::Options bench_;
};

}  // namespace
}  // namespace gradwire::cli

int main(int argc, char** argv) { return gradwire::cli::CommandLine().Run(argc, argv); }
