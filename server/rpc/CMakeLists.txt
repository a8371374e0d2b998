gradwire_library(rpc
  SOURCES admin_service.cc call.cc exchanges.cc listener.cc reduce_service.cc sender.cc upload.cc
    weights_service.cc
  PUBLIC gradwire_reduce gradwire_wire PRIVATE gRPC::grpc++_reflection spdlog::spdlog)
