gradwire_library(process SOURCES process.cc PUBLIC gradwire_base)
