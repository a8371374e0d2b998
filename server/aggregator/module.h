// What the aggregator's module exports. The server loads the module at startup, so that one server
// program can run on any version of LibTorch that has a module built for it.
#pragma once

#include "server/aggregator/torch_aggregator.h"

namespace gradwire::server {

// The functions of torch_aggregator.h. C++ types and exceptions cross this boundary, so the module
// and the server must be built from the same sources, and share one C++ library.
struct AggregatorModule {
  decltype(&NewTorchAggregator) new_aggregator;
  decltype(&WhyNoGpu) why_no_gpu;
};

// The name under which a module exports its AggregatorModule.
inline constexpr char kAggregatorSymbol[] = "gradwire_aggregator_module";

}  // namespace gradwire::server
