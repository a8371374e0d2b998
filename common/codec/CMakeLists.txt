gradwire_library(codec SOURCES codec.cc PUBLIC gradwire_api PRIVATE hwy::hwy)
# Highway has the file include itself.
set_target_properties(gradwire_codec PROPERTIES UNITY_BUILD OFF)
