gradwire_program(gradwire SOURCES history.cc main.cc status.cc table.cc
  LIBRARIES gradwire_base gradwire_bench gradwire_client absl::str_format absl::time CLI11::CLI11)
add_dependencies(programs gradwire)
