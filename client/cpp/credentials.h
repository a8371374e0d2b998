// Loads the access token and the TLS settings for a Connection.
#pragma once

#include <memory>

#include "gradwire/client.h"
#include "grpcpp/security/credentials.h"

namespace gradwire::internal {

// Fills in the token, the token file and the TLS paths that `options` leaves to the environment.
void FillCredentialsFromEnvironment(ClientOptions& options);

// Reads the token file, validates the token and the TLS files, and returns the channel credentials.
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ResolveCredentials(
    ClientOptions& options);

// Reads a token file, which must hold exactly one token. Blank lines and # comments are ignored.
absl::StatusOr<std::string> ReadToken(const std::string& path);

}  // namespace gradwire::internal
