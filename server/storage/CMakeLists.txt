gradwire_library(storage
  SOURCES checkpoint_folder.cc checkpoint_format.cc checkpoint_json.cc checkpoint_weights.cc
    checkpointer.cc file_system.cc rocks_journal.cc state_folder.cc table_format.cc
    checkpointer_rollback.cc retention.cc
  PUBLIC gradwire_data gradwire_reduce
  PRIVATE gradwire_safetensors absl::crc32c absl::str_format nlohmann_json::nlohmann_json
    RocksDB::rocksdb-shared spdlog::spdlog)
