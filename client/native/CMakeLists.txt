find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "Python's extension needs the headers of Python 3.11 or later, and is left out")
  return()
endif()

add_library(gradwire_native MODULE download.cc module.cc python.cc rpc.cc upload.cc)
gradwire_configure_target(gradwire_native)
target_link_libraries(gradwire_native PRIVATE gradwire_client gradwire_wire Python::Module)
# With the limited API, one binary serves Python 3.11 and every later release.
target_compile_definitions(gradwire_native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_options(gradwire_native PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--as-needed)
set_target_properties(gradwire_native PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so)
add_dependencies(programs gradwire_native)

# Only the checkout's main build puts it in the package, so that no other build replaces it there.
if(PROJECT_BINARY_DIR PATH_EQUAL ${PROJECT_SOURCE_DIR}/build)
  set_target_properties(gradwire_native PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/client/python/gradwire/_transport)
endif()
