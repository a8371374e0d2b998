gradwire_library(rpc
  SOURCES admin_service.cc call.cc data_service.cc exchanges.cc listener.cc queue_calls.cc
    reduce_service.cc replay_calls.cc sender.cc upload.cc weights_service.cc
  PUBLIC gradwire_data gradwire_reduce gradwire_wire
  PRIVATE absl::random_random gRPC::grpc++_reflection spdlog::spdlog)
