# Builds the aggregator's module for one PyTorch, from its headers alone. The module is linked to no
# LibTorch: the server loads the user's first, and the module finds its symbols there.
cmake_minimum_required(VERSION 3.25)
project(GradwireAggregatorModule LANGUAGES CXX)
include(../../cmake/Conventions.cmake)

set(PYTORCH_HEADERS "" CACHE PATH "The folder that holds ATen and c10")
add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE ${PYTORCH_HEADERS})
add_compile_definitions(NDEBUG)
add_subdirectory(../../server/aggregator aggregator)
