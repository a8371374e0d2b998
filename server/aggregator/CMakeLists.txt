# Needs LibTorch and nothing else: tools/aggregator-check builds this folder alone.
gradwire_library(aggregator
  SOURCES device.cc driver.cc integers.cc device_stream.cc named_state.cc packing.cc
    parameter_state.cc seat_squares.cc slices.cc torch_aggregator.cc torch_pass.cc update.cc
    votes.cc writes.cc
  PRIVATE torch ${CMAKE_DL_LIBS})

# The server loads this from ../lib/gradwire. Tests link the library above instead.
add_library(gradwire_aggregator_module MODULE module.cc)
gradwire_configure_target(gradwire_aggregator_module)
target_link_libraries(gradwire_aggregator_module PRIVATE gradwire_aggregator)
set_target_properties(gradwire_aggregator_module PROPERTIES PREFIX "" OUTPUT_NAME aggregator
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/gradwire)
