#pragma once

#include <cstdint>

#include "server/reduce/aggregator.h"

namespace gradwire::server {

// Reduces a run of an integer or boolean tensor. On the host, because these are few and ATen
// lacks most kernels for the wider unsigned types. Sums wrap, as PyTorch's do.
void CombineIntegers(const Reduction& reduction, uint64_t first, uint64_t count);

}  // namespace gradwire::server
