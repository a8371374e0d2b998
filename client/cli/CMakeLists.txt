gradwire_program(gradwire SOURCES files.cc history.cc main.cc mapped_file.cc plot.cc
    status.cc table.cc upkeep.cc
  LIBRARIES gradwire_bench gradwire_client gradwire_safetensors absl::str_format absl::time
    CLI11::CLI11 indicators::indicators)
add_dependencies(programs gradwire)
