// Joins the shares that the ranks of a team have uploaded into the team's one bundle.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/bundle_reader.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// One rank's decoded parts of the tensors.
struct Share {
  Bundle bundle;
  Reservation reservation;
  MemoryBudget::Pin pin;
};

struct JoinedShares {
  std::shared_ptr<const Layout> layout;
  // All of the bundle's bytes, in order and at most a chunk at a time. They lie in `shares`.
  std::vector<Run> runs;
  std::vector<Share> shares;
};

// `shares` are in the order of their ranks. Unless `sharded` is true, they must cover every tensor.
absl::StatusOr<JoinedShares> JoinShares(std::vector<Share> shares, bool sharded);

}  // namespace gradwire::server
