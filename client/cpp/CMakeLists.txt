gradwire_library(client
  SOURCES activity_calls.cc
    all_reduce.cc batches.cc client.cc collate.cc connection.cc credentials.cc destination.cc incoming.cc
    local_optimizer.cc merge_shards.cc membership.cc optimizer.cc outgoing.cc pull.cc queue.cc reduce_calls.cc replay.cc
    replay_writer.cc shards.cc start.cc state_calls.cc table_calls.cc weights_calls.cc worker_name.cc writes.cc
    transport/bundle_sender.cc transport/call.cc transport/shared_memory.cc transport/stream.cc
    transport/stripes.cc
  PUBLIC gradwire_api PRIVATE gradwire_wire absl::crc32c absl::random_random)
target_include_directories(gradwire_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
add_library(Gradwire::client ALIAS gradwire_client)
target_sources(gradwire_client PRIVATE checksum.cc)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # A source with options of its own stays out of the unity build.
  target_sources(gradwire_client PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
# Only its header is used, so programs that link the client need nothing more.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(gradwire_client SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
