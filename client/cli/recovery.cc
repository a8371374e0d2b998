// Implements `gradwire evict` and `gradwire rollback`.
#include <algorithm>
#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "client/cli/commands.h"
#include "client/cli/table.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace gradwire::cli {
namespace {

// A listing shows the loss or the reward, or else the first metric.
std::string DescribeMainMetric(const Metrics& metrics) {
  auto shown = metrics.find("loss");
  if (shown == metrics.end()) shown = metrics.find("reward");
  if (shown == metrics.end()) shown = metrics.begin();
  if (shown == metrics.end()) return "-";
  return absl::StrFormat("%s %.4g", Printable(shown->first), shown->second);
}

std::string DescribeSaveTime(const KeptCheckpoint& kept) {
  if (!kept.saved_at) return "-";
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", absl::FromChrono(*kept.saved_at),
                          absl::LocalTimeZone());
}

}  // namespace

absl::Status Evict(const Client& client, const std::string& model, const std::string& worker,
                   bool undo) {
  GW_ASSIGN_OR_RETURN(const bool was_member, client.Evict(model, worker, undo));
  if (undo) {
    std::cout << worker << " may join " << model << " again\n";
  } else {
    std::cout << "evicted " << worker << " from " << model
              << (was_member ? "\n" : "; it was not a member just now\n");
  }
  return absl::OkStatus();
}

absl::Status Rollback(const Client& client, const std::string& model,
                      const RollbackOptions& options) {
  GW_ASSIGN_OR_RETURN(const RolledBack done, client.Rollback(model, options));
  const ModelInfo& target = done.checkpoint.model;
  std::cout << "rolled " << model << " back to step " << target.steps << ": version "
            << done.model.version.number << " is a copy of version " << target.version.number
            << '\n';
  if (!done.checkpoint.outliers.empty()) {
    std::cout << "it was saved after rounds in which these workers were outliers: "
              << FormatNames(done.checkpoint.outliers) << '\n';
  }
  // The rollback is done, whether or not this call succeeds.
  const auto kept = client.ListCheckpoints(model).value_or(std::vector<KeptCheckpoint>());
  const auto undo = std::ranges::find(kept.rbegin(), kept.rend(), true, &KeptCheckpoint::undone);
  if (undo != kept.rend()) {
    std::cout << "to undo this and return to step " << undo->model.steps << ": gradwire rollback "
              << model << " --version " << undo->model.version.number << '\n';
  }
  return absl::OkStatus();
}

absl::Status PrintCheckpoints(const Client& client, const std::string& model) {
  GW_ASSIGN_OR_RETURN(const std::vector<KeptCheckpoint> kept, client.ListCheckpoints(model));
  const auto chosen =
      std::ranges::find(kept.rbegin(), kept.rend(), true, &KeptCheckpoint::candidate);
  std::vector<Row> rows = {{"VERSION", "STEPS", "ROUND", "SAVED", "METRIC", "NOTE"}};
  for (const KeptCheckpoint& each : kept) {
    std::string note = each.undone ? "undone" : "-";
    if (!each.outliers.empty()) note = "after outliers: " + FormatNames(each.outliers);
    if (chosen != kept.rend() && &*chosen == &each) note = "the default";
    rows.push_back({absl::StrCat(each.model.version.number), absl::StrCat(each.model.steps),
                    absl::StrCat(each.round), DescribeSaveTime(each),
                    DescribeMainMetric(each.metrics), note});
  }
  std::cout << (kept.empty() ? "No checkpoints yet.\n" : Table().Format(rows));
  return absl::OkStatus();
}

}  // namespace gradwire::cli
