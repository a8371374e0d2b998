// The Prometheus counters and histograms that RPC handlers update. The HTTP port serves them at
// /metrics.
#pragma once

#include <memory>

#include "gradwire/error.h"
#include "gradwire/training.h"
#include "prometheus/counter.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace gradwire::server {

// The metrics of all calls. No label contains text that a user supplied. Thread-safe.
class CallMetrics {
 public:
  CallMetrics();

  const std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Counter& received_bytes;
  prometheus::Counter& sent_bytes;
  // The parts of those bytes that travelled outside their calls.
  prometheus::Counter& shared_bytes;
  prometheus::Counter& striped_bytes;
  prometheus::Histogram& round_wait;
  prometheus::Histogram& memory_wait;
  prometheus::Histogram& staleness;

  // Counts a call that failed for this reason.
  void Count(Reason refusal);
  // Counts a contribution that had this outcome.
  void Count(Outcome outcome);

 private:
  prometheus::Family<prometheus::Counter>& refusals_;
  std::vector<prometheus::Counter*> outcomes_;
};

}  // namespace gradwire::server
