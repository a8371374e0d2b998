#include "server/aggregator/module.h"

namespace gradwire::server {

extern "C" const AggregatorModule gradwire_aggregator_module{NewTorchAggregator, WhyNoGpu};

}  // namespace gradwire::server
