#include "client/cpp/credentials.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/text_file.h"
#include "common/base/user_input.h"
#include "common/wire/transport.h"

namespace gradwire::internal {
namespace {

constexpr unsigned kReloadSeconds = 1;

// Checks that a file looks like PEM. gRPC would accept an unusable file, and then fail every
// handshake.
absl::Status CheckPem(const std::string& path, std::string_view role) {
  if (path.empty()) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(ExpandHome(path), role));
  if (absl::StrContains(text, "-----BEGIN ")) return absl::OkStatus();
  return Error(Reason::kInvalidRequest, role, " ", Quoted(path),
               " is not a PEM file: convert it with openssl");
}

}  // namespace

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  GW_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(ExpandHome(path), "the token file"));
  std::vector<std::string> tokens;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \t\r"), absl::SkipEmpty());
    if (!words.empty() && words[0][0] != '#') tokens.push_back(words[0]);
  }
  if (tokens.size() == 1 && std::ranges::all_of(tokens[0], absl::ascii_isgraph)) return tokens[0];
  return Error(Reason::kInvalidRequest, "the token file ", Quoted(path),
               " must hold one token, of printable ASCII");
}

void FillCredentialsFromEnvironment(ClientOptions& options) {
  if (options.token.empty() && options.token_file.empty()) {
    options.token = GetTrimmedEnv("GRADWIRE_TOKEN");
    if (options.token.empty()) options.token_file = GetTrimmedEnv("GRADWIRE_CLIENT_TOKEN_FILE");
  }
  const Tls given{GetTrimmedEnv("GRADWIRE_TLS_CA"), GetTrimmedEnv("GRADWIRE_CLIENT_CERT"),
                  GetTrimmedEnv("GRADWIRE_CLIENT_KEY")};
  if (!options.tls && !(given.ca + given.cert + given.key).empty()) options.tls = given;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ResolveCredentials(
    ClientOptions& options) {
  if (!options.token.empty() && !options.token_file.empty())
    return Error(Reason::kInvalidRequest, "give a token or a token file, not both");
  if (!options.token_file.empty()) {
    GW_ASSIGN_OR_RETURN(options.token, ReadToken(options.token_file));
  }
  options.token = Trimmed(options.token);
  if (!std::ranges::all_of(options.token, absl::ascii_isgraph)) {
    return Error(Reason::kInvalidRequest,
                 "a token is printable ASCII with no spaces: give the token alone");
  }
  if (!options.tls) return grpc::InsecureChannelCredentials();
  wire::DisableOpenSslCleanup();
  const Tls& tls = *options.tls;
  if (tls.cert.empty() != tls.key.empty()) {
    return Error(Reason::kInvalidRequest, "give the client's certificate and its key, or neither");
  }
  GW_RETURN_IF_ERROR(CheckPem(tls.ca, "the CA"));
  GW_RETURN_IF_ERROR(CheckPem(tls.cert, "the certificate"));
  GW_RETURN_IF_ERROR(CheckPem(tls.key, "the key"));
  if (tls.ca.empty() && tls.cert.empty()) return grpc::SslCredentials({});
  const auto watcher = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      ExpandHome(tls.key), ExpandHome(tls.cert), ExpandHome(tls.ca), kReloadSeconds);
  grpc::experimental::TlsChannelCredentialsOptions watched;
  if (!tls.ca.empty()) watched.set_root_certificate_provider(watcher);
  if (!tls.cert.empty()) watched.set_identity_certificate_provider(watcher);
  return grpc::experimental::TlsCredentials(watched);
}

}  // namespace gradwire::internal
