gradwire_library(rpc
  SOURCES admin_service.cc call.cc checkpoint_calls.cc claims.cc data_service.cc exchanges.cc
    join_call.cc joined_shares.cc listener.cc metrics.cc queue_calls.cc recovery_calls.cc
    reduce_service.cc refresh_calls.cc replay_calls.cc requests.cc scope.cc sender.cc share_calls.cc
    shared_upload.cc shares.cc state_calls.cc stripes.cc tls.cc tokens.cc transport_service.cc
    upload.cc weights_service.cc
  PUBLIC gradwire_data gradwire_reduce gradwire_wire prometheus-cpp::core
  PRIVATE absl::random_random gRPC::grpc++_reflection OpenSSL::SSL spdlog::spdlog)
