gradwire_library(runtime
  SOURCES download.cc executor.cc memory_budget.cc shared_bundle.cc signal.cc async_mutex.cc
    memory_session.cc parallel.cc regions.cc
  PUBLIC gradwire_tensor PRIVATE absl::random_random)
