gradwire_library(tensor
  SOURCES buffer_pool.cc bundle_reader.cc bundle_writer.cc delta_specs.cc layout.cc row_grid.cc
    topk_specs.cc
  PUBLIC gradwire_base gradwire_codec absl::cord absl::flat_hash_map absl::synchronization)
