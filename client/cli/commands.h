#pragma once

#include <cstdint>
#include <string>

#include "gradwire/client.h"

namespace gradwire::cli {

absl::Status PrintStatus(const Client& client, bool json);

struct HistoryOptions {
  std::string model;
  uint64_t after_round = 0;
  bool json = false;
  bool csv = false;
  bool follow = false;
};
absl::Status PrintHistory(const Client& client, const HistoryOptions& options);

}  // namespace gradwire::cli
