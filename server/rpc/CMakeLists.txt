gradwire_library(rpc
  SOURCES admin_service.cc call.cc data_service.cc exchanges.cc listener.cc metrics.cc queue_calls.cc
    reduce_service.cc replay_calls.cc requests.cc sender.cc state_calls.cc tls.cc tokens.cc
    join_call.cc joined_shares.cc share_calls.cc shares.cc claims.cc recovery_calls.cc scope.cc
    shared_upload.cc stripes.cc transport_service.cc upload.cc weights_service.cc
  PUBLIC gradwire_data gradwire_reduce gradwire_wire prometheus-cpp::core
  PRIVATE absl::random_random gRPC::grpc++_reflection OpenSSL::SSL spdlog::spdlog)
