gradwire_library(safetensors SOURCES header.cc
  PUBLIC gradwire_base PRIVATE absl::flat_hash_map nlohmann_json::nlohmann_json)
