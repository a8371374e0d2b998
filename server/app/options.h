// The command-line flags of gradwire-server, which main parses and passes to Server::Start.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <variant>

#include "common/base/user_input.h"
#include "gradwire/model.h"

namespace gradwire::server {

// The server's settings. `gradwire-server --help` describes each field.
struct Options {
  std::string listen = kDefaultAddress;
  std::string device = "auto";
  uint64_t memory_limit = 0;
  uint64_t table_memory = 0;
  size_t threads = 0;
  size_t max_models = 1024;
  size_t max_groups = 1024;
  size_t max_tables = 1024;
  size_t max_streams = 10000;
  size_t max_tensors = 1000000;
  Seconds idle_timeout{60};
  Seconds keepalive{10};
  uint64_t stream_window = 0;
  int parent_pid = 0;
  std::string state_dir;
  Seconds checkpoint_interval{60};
  uint64_t checkpoint_rounds = 0;
  size_t keep_checkpoints = 8;
  bool lazy_pushes = false;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  std::string token_file;
  bool insecure = false;
  std::string http_listen;
  bool public_metrics = false;
  std::string log_level = "info";
  std::string log_format = "text";
};

// Reads the options from the flags and the GRADWIRE_<FLAG> environment variables, and fills in the
// defaults that depend on the machine. If it printed help or an error, returns an exit code
// instead.
std::variant<Options, int> ParseOptions(int argc, char** argv);

}  // namespace gradwire::server
