gradwire_library(torch SOURCES host_tensors.cc tensor_calls.cc torch_optimizer.cc torch_schedule.cc
    torch_settings.cc torch_state.cc
  PUBLIC gradwire_client torch PRIVATE gradwire_base)
target_include_directories(gradwire_torch PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
add_library(Gradwire::torch ALIAS gradwire_torch)
