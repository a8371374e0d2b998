gradwire_library(data
  SOURCES entry_index.cc open_groups.cc queue.cc queue_consumer.cc queue_entry.cc queue_producer.cc
    replay.cc sum_tree.cc table.cc table_memory.cc table_store.cc
  PUBLIC gradwire_runtime absl::btree PRIVATE spdlog::spdlog)
