set(GRADWIRE_PROTOS tensor weights reduce data admin transport)
list(TRANSFORM GRADWIRE_PROTOS PREPEND gradwire/v1/)
set(GRADWIRE_PROTOS ${GRADWIRE_PROTOS} PARENT_SCOPE)

foreach(proto IN LISTS GRADWIRE_PROTOS)
  list(APPEND inputs ${proto}.proto)
  list(APPEND headers ${proto}.pb.h ${proto}.grpc.pb.h)
  list(APPEND sources ${proto}.pb.cc ${proto}.grpc.pb.cc)
  # Each defines the same static names.
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${proto}.pb.cc
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endforeach()
list(TRANSFORM headers PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)

add_custom_command(
  OUTPUT ${headers} ${sources}
  COMMAND protobuf::protoc -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR}
    --grpc_out=${CMAKE_CURRENT_BINARY_DIR}
    --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${inputs}
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

set(health ${CMAKE_CURRENT_BINARY_DIR}/grpc/health/v1/health.pb.cc)
add_custom_command(
  OUTPUT ${health}
  COMMAND protobuf::protoc -I. --cpp_out=${CMAKE_CURRENT_BINARY_DIR} grpc/health/v1/health.proto
  DEPENDS grpc/health/v1/health.proto
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
# An object, not an archive: nothing refers to it, and it must still be linked.
add_library(gradwire_health_descriptor OBJECT ${health})
target_include_directories(gradwire_health_descriptor PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(gradwire_health_descriptor PUBLIC protobuf::libprotobuf)

add_library(gradwire_protos STATIC ${sources})
set_target_properties(gradwire_protos PROPERTIES EXPORT_NAME protos)
target_include_directories(gradwire_protos SYSTEM PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
target_link_libraries(gradwire_protos PUBLIC gRPC::grpc++ protobuf::libprotobuf)
