// Loads the aggregator's module, and with it LibTorch, from lib/gradwire beside the server's bin.
//
// A CMake build has one module, aggregator.so, which is linked to the LibTorch that it was built
// with. The wheel has no LibTorch, and one module for each PyTorch that it supports, such as
// aggregator-2.11.0.so. There, GRADWIRE_PYTORCH names the folder of the user's `torch` package.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/aggregator/module.h"

namespace gradwire::server {

// Returns the module, which stays loaded until the process ends.
absl::StatusOr<const AggregatorModule*> LoadAggregator();

// Returns which of the versions in `built` has a module that can run on PyTorch `installed`, or an
// error that names the supported versions. `installed` is empty if there is no PyTorch.
absl::StatusOr<std::string> ChooseModule(const std::string& installed,
                                         std::span<const std::string> built);

}  // namespace gradwire::server
