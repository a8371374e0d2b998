# Needs LibTorch and nothing else: tools/aggregator-check builds this folder alone.
gradwire_library(aggregator
  SOURCES device.cc driver.cc integers.cc device_stream.cc named_state.cc packing.cc
    parameter_state.cc slices.cc torch_aggregator.cc torch_pass.cc update.cc writes.cc
  PRIVATE torch ${CMAKE_DL_LIBS})
