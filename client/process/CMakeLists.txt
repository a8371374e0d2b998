gradwire_library(process SOURCES network_namespace.cc process.cc PUBLIC gradwire_base)
