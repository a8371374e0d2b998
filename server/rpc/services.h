// Creates Gradwire's gRPC services, which the Listener registers.
#pragma once

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "server/rpc/backend.h"

namespace gradwire::server {

// `backend` must outlive the returned service.
std::unique_ptr<grpc::Service> NewWeightsService(Backend& backend);
std::unique_ptr<grpc::Service> NewReduceService(Backend& backend);
std::unique_ptr<grpc::Service> NewDataService(Backend& backend);
std::unique_ptr<grpc::Service> NewAdminService(Backend& backend);
std::unique_ptr<grpc::Service> NewTransportService(Backend& backend);

}  // namespace gradwire::server
