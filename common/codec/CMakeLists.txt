gradwire_library(codec SOURCES codec.cc sum.cc PUBLIC gradwire_api PRIVATE hwy::hwy)
# A fused multiply-add would round differently on the processors that have one.
target_compile_options(gradwire_codec PRIVATE -ffp-contract=off)
# Highway has each file include itself.
set_target_properties(gradwire_codec PROPERTIES UNITY_BUILD OFF)
