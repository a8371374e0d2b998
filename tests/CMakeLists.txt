find_package(GTest CONFIG REQUIRED)
find_package(Python REQUIRED)
include(GoogleTest)

function(gradwire_add_tests program)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 120)
endfunction()

add_subdirectory(aggregator)
gradwire_add_tests(aggregator_test)

gradwire_program(unit_test
  SOURCES unit/bundle_test.cc unit/codec_test.cc unit/full_device_test.cc unit/machine_test.cc
    unit/memory_budget_test.cc unit/quorum_test.cc
  LIBRARIES gradwire_aggregator gradwire_app hwy::hwy GTest::gtest_main)
gradwire_add_tests(unit_test)

gradwire_program(client_test SOURCES client/client_test.cc client/retry_test.cc client/torch_test.cc
  LIBRARIES gradwire_process gradwire_torch GTest::gtest_main)
gradwire_add_tests(client_test)

# The Python tests call the server through stubs generated as any user would generate them.
set(stubs ${PROJECT_BINARY_DIR}/python)
list(TRANSFORM GRADWIRE_PROTOS APPEND .proto OUTPUT_VARIABLE protos)
list(TRANSFORM protos PREPEND ${PROJECT_SOURCE_DIR}/protos/)
find_program(GRPC_PYTHON_PLUGIN grpc_python_plugin REQUIRED)
file(MAKE_DIRECTORY ${stubs})
add_custom_command(OUTPUT ${stubs}/gradwire/v1/tensor_pb2.py DEPENDS ${protos}
  COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR}/protos --python_out=${stubs} --grpc_out=${stubs}
    --plugin=protoc-gen-grpc=${GRPC_PYTHON_PLUGIN} ${protos})
add_custom_target(python_stubs ALL DEPENDS ${stubs}/gradwire/v1/tensor_pb2.py)

foreach(folder integration fault package)
  add_test(NAME ${folder} COMMAND Python::Interpreter -m pytest -q tests/${folder}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${folder} PROPERTIES TIMEOUT 600 COST 100
    ENVIRONMENT "PYTHONPATH=${stubs};GRADWIRE_TEST_BUILD=${PROJECT_BINARY_DIR}")
endforeach()
