# Compiler settings and target helpers, shared with the aggregator's stand-alone build.

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH GRADWIRE_ROOT)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# With no absolute paths in the objects, ccache serves every checkout on a machine.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${GRADWIRE_ROOT}/=>)

# Most of the time to compile or lint a file goes on gRPC's and LibTorch's headers.
option(CMAKE_UNITY_BUILD "Compile each target's sources together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

option(GRADWIRE_WERROR "Treat compiler warnings as errors" OFF)

function(gradwire_configure_target target)
  target_include_directories(${target} PRIVATE ${GRADWIRE_ROOT} ${GRADWIRE_ROOT}/common/api)
  # Designated initializers leave fields at their defaults on purpose.
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  # GCC takes a source in a unity build for a header, and objects to its coroutines' frames.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Werror=thread-safety>)
  if(GRADWIRE_WERROR)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
endfunction()

# gradwire_library(NAME SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...]) -> gradwire_NAME
function(gradwire_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(gradwire_${name} STATIC ${arg_SOURCES})
  set_target_properties(gradwire_${name} PROPERTIES EXPORT_NAME ${name})
  target_link_libraries(gradwire_${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  gradwire_configure_target(gradwire_${name})
endfunction()

# gradwire_program(NAME SOURCES ... LIBRARIES ...)
function(gradwire_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  gradwire_configure_target(${name})
endfunction()
