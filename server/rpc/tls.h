#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"

namespace gradwire::server {

// PEM files.
struct TlsFiles {
  // Empty: no TLS.
  std::string cert;
  std::string key;
  // Set: every client needs a certificate that this signed.
  std::string client_ca;
};

// The files are read again every second, for new connections.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CredentialsFor(const TlsFiles& files);

}  // namespace gradwire::server
