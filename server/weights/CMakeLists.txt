gradwire_library(weights SOURCES merge.cc model.cc model_store.cc pull.cc PUBLIC gradwire_runtime)
