#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_interceptor.h"

namespace gradwire::server {

enum class Access : uint8_t { kRead, kWrite };

// The bearer tokens of a file. Only their digests are held, and no message shows one. Thread-safe.
class Tokens {
 public:
  static absl::StatusOr<std::unique_ptr<Tokens>> Load(const std::filesystem::path& file);

  // Takes up a changed file. One that is unusable is logged, and the tokens stay as they were.
  void Reload();
  absl::Status Check(const grpc::ServerContextBase& context, Access needed) const;

  // gRPC serves reflection itself, so that is checked from outside.
  std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> NewReflectionGuard() const;

 private:
  using Digest = std::array<unsigned char, 32>;
  struct Token {
    Digest digest;
    Access access;
  };

  explicit Tokens(std::filesystem::path file) : file_(std::move(file)) {}
  static Digest DigestOf(std::string_view text);
  absl::Status Read();

  const std::filesystem::path file_;
  // Of the file, as last read.
  Digest seen_{};
  mutable absl::Mutex mutex_;
  std::vector<Token> tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
