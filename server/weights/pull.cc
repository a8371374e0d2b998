#include "server/weights/pull.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

absl::StatusOr<BundleView> Select(const Snapshot& snapshot, const std::vector<std::string>& names) {
  if (names.empty()) return BundleView{snapshot.bundle, snapshot.all};
  auto selection = std::make_shared<Selection>();
  for (const std::string& name : names) {
    const std::optional<uint32_t> index = snapshot.layout().Find(name);
    if (!index) {
      return Error(Reason::kTensorNotFound, "model ", Quoted(snapshot.info.name), " has no tensor ",
                   Quoted(name), snapshot.layout().SuggestName(name),
                   ". Pull with no names to see them all");
    }
    selection->push_back(*index);
  }
  std::ranges::sort(*selection);
  selection->erase(std::unique(selection->begin(), selection->end()), selection->end());
  return BundleView{snapshot.bundle, std::move(selection), /*cache_encoding=*/false};
}

}  // namespace

absl::StatusOr<Pulled> Pull(const ModelStore::Found& found, const PullOrder& order) {
  const ModelInfo& newest = found.snapshot->info;
  const SnapshotPtr snapshot =
      order.version ? found.model->FindKept(*order.version) : found.snapshot;
  if (!snapshot) {
    return Error(Reason::kVersionNotKept, "model ", Quoted(newest.name),
                 " does not keep that version, only numbers ", newest.kept_versions.front(), " to ",
                 newest.version.number, " of epoch ", newest.version.epoch,
                 ": pull one of those, or push with a higher keep_versions");
  }
  Pulled pulled{snapshot->info};
  pulled.model.kept_versions = newest.kept_versions;
  GW_ASSIGN_OR_RETURN(BundleView view, Select(*snapshot, order.names));
  // Only the newest version may cache its encoded chunks, because only its cache is dropped when
  // memory is short.
  view.cache_encoding &= snapshot == found.snapshot;
  if (order.have && snapshot->Is(*order.have)) return pulled;
  pulled.tensors = std::move(view);
  pulled.snapshot = snapshot;
  if (order.base && order.base->number > 0 && snapshot->InEpoch(*order.base))
    pulled.deltas = found.model->delta_log();
  return pulled;
}

}  // namespace gradwire::server
