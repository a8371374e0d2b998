find_package(GTest CONFIG REQUIRED)
find_package(Python REQUIRED)
include(GoogleTest)

function(gradwire_add_tests program)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 120)
endfunction()

add_subdirectory(unit/aggregator)
gradwire_add_tests(aggregator_test)

file(GLOB sources CONFIGURE_DEPENDS unit/common/*_test.cc)
gradwire_program(common_test SOURCES ${sources} LIBRARIES gradwire_tensor hwy::hwy GTest::gtest_main)
gradwire_add_tests(common_test)

file(GLOB sources CONFIGURE_DEPENDS unit/server/*_test.cc)
gradwire_program(server_test SOURCES ${sources}
  LIBRARIES gradwire_aggregator gradwire_app RocksDB::rocksdb-shared GTest::gtest_main)
gradwire_add_tests(server_test)
add_library(fake_driver MODULE unit/server/fake_driver.cc)
add_dependencies(server_test fake_driver)
target_compile_definitions(server_test PRIVATE FAKE_DRIVER="$<TARGET_FILE:fake_driver>")

file(GLOB sources CONFIGURE_DEPENDS integration/cpp/*_test.cc)
gradwire_program(client_test SOURCES ${sources} LIBRARIES gradwire_process gradwire_torch GTest::gtest_main)
gradwire_add_tests(client_test)

# Optimizing these takes longer than it saves. The libraries that they test stay optimized.
if(NOT GRADWIRE_SANITIZER)
  foreach(program aggregator_test client_test server_test)
    target_compile_options(${program} PRIVATE -O0)
  endforeach()
endif()

add_subdirectory(fuzz)

# One test for each Python file, so that `ctest -R` can pick it. A full run uses pytest directly.
# pytest exits with 5 if a file has only long tests.
set(environment PYTHONPATH=${PROJECT_SOURCE_DIR}/client/python
  GRADWIRE_TEST_BUILD=${PROJECT_BINARY_DIR} GRADWIRE_TEST_SANITIZER=${GRADWIRE_SANITIZER})
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.py)
foreach(file ${files})
  add_test(NAME ${file} COMMAND Python::Interpreter -m pytest -q tests/${file}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${file} PROPERTIES TIMEOUT 1800 LABELS pytest SKIP_RETURN_CODE 5
    ENVIRONMENT "${environment}")
endforeach()

if(GRADWIRE_SANITIZER STREQUAL thread)
  add_library(visible_batches OBJECT support/sanitizers/visible_batches.cc)
  foreach(program client_test gradwire gradwire-demo gradwire-server gradwire-worker)
    target_link_libraries(${program} PRIVATE visible_batches)
  endforeach()
endif()
