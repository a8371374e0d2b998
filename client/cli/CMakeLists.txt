gradwire_program(gradwire SOURCES history.cc main.cc mapped_file.cc plot.cc pull.cc push.cc
    status.cc table.cc transfer.cc admin.cc recovery.cc
  LIBRARIES gradwire_bench gradwire_client gradwire_dashboard gradwire_flags gradwire_safetensors
    absl::str_format absl::time indicators::indicators)
add_dependencies(programs gradwire)
