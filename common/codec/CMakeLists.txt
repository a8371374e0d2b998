gradwire_library(codec SOURCES codec.cc PUBLIC gradwire_api PRIVATE hwy::hwy)
# A fused multiply-add would round differently on the processors that have one.
target_compile_options(gradwire_codec PRIVATE -ffp-contract=off)
# Highway has the file include itself.
set_target_properties(gradwire_codec PROPERTIES UNITY_BUILD OFF)
