gradwire_library(weights SOURCES delta_log.cc merge.cc model.cc model_store.cc pull.cc pushed_deltas.cc
    readers.cc
  PUBLIC gradwire_runtime absl::btree)
