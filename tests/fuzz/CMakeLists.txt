gradwire_library(fuzz SOURCES checkpoints.cc chunks.cc codecs.cc deltas.cc entry.cc safetensors.cc topk.cc
  PRIVATE gradwire_aggregator gradwire_safetensors gradwire_storage gradwire_wire absl::check
    absl::crc32c absl::log_globals hwy::hwy nlohmann_json::nlohmann_json spdlog::spdlog)

gradwire_program(fuzz_test SOURCES findings_test.cc LIBRARIES gradwire_fuzz GTest::gtest_main)
target_compile_definitions(fuzz_test PRIVATE GRADWIRE_FINDINGS="${CMAKE_CURRENT_SOURCE_DIR}/findings")
gradwire_add_tests(fuzz_test)

if(GRADWIRE_SANITIZER STREQUAL address)
  add_executable(gradwire-fuzz $<TARGET_OBJECTS:gradwire_fuzz>)
  target_link_libraries(gradwire-fuzz PRIVATE gradwire_fuzz -fsanitize=fuzzer)
  foreach(parser codec tensor wire safetensors storage)
    target_compile_options(gradwire_${parser} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
