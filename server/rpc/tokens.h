// Bearer-token authentication for --token-file. Every RPC is checked when it starts, and again
// periodically, so that removing a token from the file also ends its open calls.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_interceptor.h"
#include "server/rpc/scope.h"

namespace gradwire::server {

// The tokens of one file. Only their SHA-256 digests are kept, and no error or log message contains
// a token. Thread-safe.
class Tokens {
 public:
  static absl::StatusOr<std::unique_ptr<Tokens>> Load(const std::filesystem::path& file);

  // Reads the file again. A change takes effect only after two consecutive reads agree, so that a
  // half-written file revokes nothing. Invalid lines are skipped, and the first error is logged.
  // Returns whether the tokens may have changed.
  bool Reload();

  // Returns a function that checks a claim against the call's token. Each invocation uses the
  // tokens that are valid at that time.
  Authority AuthorityOf(const grpc::ServerContextBase& context) const;
  // Returns GetIdentityResponse.worker for a call with this "authorization" header.
  std::string WorkerOf(std::string_view header) const;

  // Returns an interceptor factory that checks the tokens of reflection calls. gRPC serves those
  // calls itself, so they do not pass through Gradwire's handlers.
  std::unique_ptr<grpc::experimental::ServerInterceptorFactoryInterface> NewReflectionGuard() const;

 private:
  using Digest = std::array<unsigned char, 32>;
  struct Token {
    Digest digest;
    Scope scope;
  };

  explicit Tokens(std::filesystem::path file) : file_(std::move(file)) {}
  static Digest DigestOf(std::string_view text);
  static Digest DigestOfFile(const absl::StatusOr<std::string>& text);
  // Returns nullopt if the header has no bearer token.
  static std::optional<Digest> DigestInHeader(std::string_view header);
  // A token that is on several lines has the limits of all of them.
  absl::Status Check(const Digest& digest, const Claim& claim) const;
  // Replaces the tokens with the valid ones in `text`, the result of reading the file. Returns the
  // first error.
  absl::Status Adopt(const absl::StatusOr<std::string>& text);

  const std::filesystem::path file_;
  // The digests of the file as it was last read, and as it was last adopted.
  Digest seen_{};
  Digest adopted_{};
  mutable absl::Mutex mutex_;
  std::vector<Token> tokens_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
