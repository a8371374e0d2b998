gradwire_library(weights SOURCES merge.cc model.cc model_store.cc pull.cc readers.cc
  PUBLIC gradwire_runtime absl::btree)
