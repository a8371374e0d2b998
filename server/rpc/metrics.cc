#include "server/rpc/metrics.h"

#include "gradwire/v1/reduce.pb.h"

namespace gradwire::server {
namespace {

using Buckets = prometheus::Histogram::BucketBoundaries;

Buckets SecondsBuckets() { return {0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 600}; }

auto& Counters(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& Histogram(prometheus::Registry& registry, const char* name, const char* help,
                const Buckets& buckets) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, buckets);
}

}  // namespace

CallMetrics::CallMetrics()
    : received_bytes(Counters(*registry, "gradwire_received_bytes_total",
                              "Tensor bytes received, as encoded on the wire")
                         .Add({})),
      sent_bytes(Counters(*registry, "gradwire_sent_bytes_total",
                          "Tensor bytes sent, as encoded on the wire")
                     .Add({})),
      shared_bytes(Counters(*registry, "gradwire_shared_bytes_total",
                            "Tensor bytes received or sent through shared memory")
                       .Add({})),
      striped_bytes(Counters(*registry, "gradwire_striped_bytes_total",
                             "Tensor bytes received or sent on additional connections")
                        .Add({})),
      round_wait(Histogram(*registry, "gradwire_round_wait_seconds",
                           "Time from a contribution's last byte to the start of its answer",
                           SecondsBuckets())),
      memory_wait(Histogram(*registry, "gradwire_memory_wait_seconds",
                            "How long a contribution waited for memory", SecondsBuckets())),
      staleness(Histogram(*registry, "gradwire_staleness_versions",
                          "How many versions behind the model a gradient was",
                          {0, 1, 2, 4, 8, 16, 64, 256})),
      refusals_(Counters(*registry, "gradwire_refusals_total", "Calls that the server refused")) {
  auto& family =
      Counters(*registry, "gradwire_contributions_total", "Contributions to steps and all-reduces");
  for (int number = 1; number <= v1::Outcome_MAX; ++number) {
    const std::string name(NameOf(static_cast<Outcome>(number)));
    outcomes_.push_back(&family.Add({{"outcome", name}}));
  }
}

void CallMetrics::Count(Reason refusal) {
  refusals_.Add({{"reason", std::string(NameOf(refusal))}}).Increment();
}

void CallMetrics::Count(Outcome outcome) {
  outcomes_.at(static_cast<size_t>(outcome) - 1)->Increment();
}

}  // namespace gradwire::server
