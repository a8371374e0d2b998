gradwire_library(app SOURCES aggregator_loader.cc logging.cc monitor.cc options.cc server.cc
  PUBLIC gradwire_rpc gradwire_storage prometheus-cpp::pull
  PRIVATE gradwire_flags absl::log_initialize absl::log_globals absl::log_sink_registry
    nlohmann_json::nlohmann_json spdlog::spdlog ${CMAKE_DL_LIBS})

gradwire_program(gradwire-server SOURCES main.cc
  LIBRARIES gradwire_app gradwire_health_descriptor spdlog::spdlog)
add_dependencies(gradwire-server gradwire_aggregator_module)
add_dependencies(programs gradwire-server)
