gradwire_library(runtime
  SOURCES async_mutex.cc bundle_view.cc download.cc executor.cc memory_budget.cc memory_session.cc
    parallel.cc regions.cc shared_bundle.cc signal.cc
  PUBLIC gradwire_tensor PRIVATE absl::random_random)
