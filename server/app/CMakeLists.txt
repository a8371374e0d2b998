gradwire_library(app SOURCES machine.cc options.cc server.cc
  PUBLIC gradwire_rpc PRIVATE gradwire_aggregator CLI11::CLI11 spdlog::spdlog)

gradwire_program(gradwire-server SOURCES main.cc
  LIBRARIES gradwire_app gradwire_health_descriptor spdlog::spdlog)
add_dependencies(programs gradwire-server)
