// Creates the LibTorch implementation of the Aggregator interface, which does the arithmetic of
// rounds. The server calls it at startup. This header includes nothing from LibTorch.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "common/codec/sum.h"
#include "server/reduce/aggregator.h"

namespace gradwire::server {

struct AggregatorOptions {
  // "auto", "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  // How many slices may run at once.
  size_t streams = 1;
  // Allocates host memory for optimizer state. If unset, LibTorch's allocator is used.
  std::function<std::shared_ptr<std::byte>(size_t)> allocate;
  // A faster way to decode and sum into float32 on the CPU. If null, ATen does that, as it does on
  // a GPU and for float64.
  decltype(&WeightedSum) sum = nullptr;
  // The same for a median or a trimmed mean.
  decltype(&TrimmedMean) trimmed_mean = nullptr;

  // Treats the CPU like a GPU, with separate memory and copies in both directions, so that machines
  // without a GPU can test that code path.
  bool emulate_device_memory = false;
  // The most elements in one slice, which must be a multiple of kBlockElements. 0 chooses a size
  // that suits the device.
  size_t slice_elements = 0;
};

// Throws std::invalid_argument, with a message for the operator, if the device is unavailable.
std::unique_ptr<Aggregator> NewTorchAggregator(AggregatorOptions options);

// Returns why no GPU can be used, or "" if one can.
std::string WhyNoGpu();

}  // namespace gradwire::server
