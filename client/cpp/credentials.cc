#include "client/cpp/credentials.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/text_file.h"
#include "common/base/typed.h"

namespace gradwire::internal {
namespace {

absl::StatusOr<std::string> ReadPem(const std::string& path, std::string_view role) {
  if (path.empty()) return "";
  GW_ASSIGN_OR_RETURN(std::string text, ReadTextFile(ExpandHome(path), role));
  if (absl::StrContains(text, "-----BEGIN ")) return text;
  return Error(Reason::kInvalidRequest, role, " ", Quoted(path),
               " is not a PEM file: convert it with openssl");
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ResolveCredentials(
    ClientOptions& options) {
  if (options.token.empty()) options.token = Variable("GRADWIRE_TOKEN");
  options.token = Trimmed(options.token);
  if (!std::ranges::all_of(options.token, absl::ascii_isgraph)) {
    return Error(Reason::kInvalidRequest,
                 "a token is printable ASCII with no spaces: give the token alone");
  }
  const Tls given{Variable("GRADWIRE_TLS_CA"), Variable("GRADWIRE_CLIENT_CERT"),
                  Variable("GRADWIRE_CLIENT_KEY")};
  if (!options.tls && !(given.ca + given.cert + given.key).empty()) options.tls = given;
  if (!options.tls) return grpc::InsecureChannelCredentials();
  const Tls& tls = *options.tls;
  if (tls.cert.empty() != tls.key.empty()) {
    return Error(Reason::kInvalidRequest, "give the client's certificate and its key, or neither");
  }
  grpc::SslCredentialsOptions pem;
  GW_ASSIGN_OR_RETURN(pem.pem_root_certs, ReadPem(tls.ca, "the CA"));
  GW_ASSIGN_OR_RETURN(pem.pem_cert_chain, ReadPem(tls.cert, "the certificate"));
  GW_ASSIGN_OR_RETURN(pem.pem_private_key, ReadPem(tls.key, "the key"));
  return grpc::SslCredentials(pem);
}

}  // namespace gradwire::internal
