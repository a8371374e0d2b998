gradwire_library(codec SOURCES checksum.cc codec.cc delta.cc delta_stream.cc indices.cc largest.cc
    numbers.cc sparse_step.cc sum.cc topk.cc
  PUBLIC gradwire_api PRIVATE hwy::hwy)
# A fused multiply-add would round differently on the processors that have one.
target_compile_options(gradwire_codec PRIVATE -ffp-contract=off)
# Highway has each file include itself.
set_target_properties(gradwire_codec PROPERTIES UNITY_BUILD OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(gradwire_codec PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
endif()
# Only its header is used, so programs that link the library need nothing more.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
target_include_directories(gradwire_codec SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
