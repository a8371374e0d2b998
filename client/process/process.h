// Child processes, for the benchmark, the demo and the tests.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire {

// A child whose standard input and output carry lines to and from its parent. It is killed when
// this is destroyed, or when the thread that started it ends.
class Process {
 public:
  static absl::StatusOr<Process> Start(const std::vector<std::string>& command,
                                       const std::set<std::string_view>& hidden_variables = {});
  Process(Process&& other) noexcept;
  ~Process() { Kill(); }

  pid_t id() const { return id_; }
  void Tell(std::string_view line) const;
  void Kill();

  // The next line from each. Fails as soon as any of them ends without one.
  static absl::StatusOr<std::vector<std::string>> ReadLines(std::span<Process> processes);

 private:
  Process(std::string name, pid_t id, int socket)
      : name_(std::move(name)), id_(id), socket_(socket) {}

  std::string name_;
  pid_t id_;
  int socket_;
  std::string unread_;
};

std::filesystem::path OwnExecutable();

// The gradwire-server beside this program, by default on a free port of this machine.
struct LocalServer {
  static absl::StatusOr<LocalServer> Start(const std::vector<std::string>& flags = {},
                                           const std::string& listen = "127.0.0.1:0");

  Process process;
  std::string address;
};

}  // namespace gradwire
