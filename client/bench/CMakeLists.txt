gradwire_library(bench SOURCES bench.cc table_bench.cc worker.cc workload.cc
  PUBLIC gradwire_client nlohmann_json::nlohmann_json
  PRIVATE gradwire_process absl::crc32c absl::str_format)
