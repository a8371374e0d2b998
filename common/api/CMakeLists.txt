gradwire_library(api SOURCES error.cc PUBLIC absl::status absl::statusor absl::strings
  PRIVATE absl::cord)
target_compile_features(gradwire_api PUBLIC cxx_std_20)
target_include_directories(gradwire_api PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
