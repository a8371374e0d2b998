gradwire_library(wire SOURCES activity_messages.cc chunks.cc errors.cc messages.cc table_messages.cc
    training_messages.cc transport.cc
  PUBLIC gradwire_tensor gradwire_protos)
target_link_libraries(gradwire_wire PRIVATE OpenSSL::Crypto absl::flags_reflection)
