// The entry point of gradwire-server. It parses the flags, starts the Server, and calls its Tick
// until SIGTERM or SIGINT arrives, or the parent that --parent-pid names has ended.

#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/base/allocator.h"
#include "server/app/logging.h"
#include "server/app/server.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

constexpr std::chrono::milliseconds kTick{50};

std::atomic<bool> stop_asked = false;

int Run(const Options& options) {
  // The only files that the server writes are its state, which other users must not access.
  umask(S_IRWXG | S_IRWXO);
  // Each large tensor in shared memory takes a file descriptor.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  KeepFreedMemory();
  LimitHeaps(static_cast<int>(options.threads + 1) / 2);
  StartLogging(options.log_level, options.log_format);
  for (const int signal : {SIGTERM, SIGINT}) std::signal(signal, [](int) { stop_asked = true; });
  // Keep running if the process that reads the log exits.
  std::signal(SIGPIPE, SIG_IGN);
  // Make exceeding the file size limit an ordinary write error, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);

  const absl::StatusOr<std::unique_ptr<Server>> server = Server::Start(options);
  if (!server.ok()) {
    spdlog::error("{}", server.status().message());
    return 1;
  }
  // One write, so that a program that has read the first line knows whether there is a second.
  std::string announcement = absl::StrCat("listening on ", (*server)->address(), "\n");
  if (const Monitor* monitor = (*server)->monitor()) {
    const bool all = monitor->has_metrics();
    absl::StrAppend(&announcement, all ? "metrics" : "health", " on http://", monitor->address(),
                    all ? "/metrics\n" : "/healthz\n");
  }
  std::cout << announcement << std::flush;
  // An orphan is given another parent.
  while (!stop_asked && (options.parent_pid == 0 || getppid() == options.parent_pid)) {
    std::this_thread::sleep_for(kTick);
    (*server)->Tick();
  }
  spdlog::info("stopping");
  const absl::Status stopped = (*server)->Stop();
  if (!stopped.ok())
    spdlog::error("the next start resumes without the latest changes: {}", stopped.message());
  return stopped.ok() ? 0 : 1;
}

}  // namespace
}  // namespace gradwire::server

int main(int argc, char** argv) {
  const auto parsed = gradwire::server::ParseOptions(argc, argv);
  if (const int* exit_code = std::get_if<int>(&parsed)) return *exit_code;
  return gradwire::server::Run(*std::get_if<gradwire::server::Options>(&parsed));
}
