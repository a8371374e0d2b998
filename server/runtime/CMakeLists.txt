gradwire_library(runtime
  SOURCES download.cc executor.cc memory_budget.cc shared_bundle.cc signal.cc turns.cc
  PUBLIC gradwire_tensor)
