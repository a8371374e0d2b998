gradwire_library(base SOURCES allocator.cc epochs.cc machine.cc names.cc text.cc text_file.cc unix_socket.cc
    user_input.cc
  PUBLIC gradwire_api PRIVATE absl::random_random absl::str_format)
target_compile_definitions(gradwire_base PUBLIC
  $<BUILD_INTERFACE:GRADWIRE_RELEASE="${PROJECT_VERSION}">)
