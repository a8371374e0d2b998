gradwire_library(flags SOURCES flags.cc PUBLIC CLI11::CLI11 PRIVATE gradwire_base absl::time)
