// Chooses which of a model's tensors a Trainer sends in the reply to a step.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "server/reduce/training/changed_rows.h"
#include "server/reduce/training/plan.h"
#include "server/runtime/download.h"
#include "server/runtime/executor.h"
#include "server/runtime/task.h"
#include "server/weights/snapshot.h"

namespace gradwire::server {

// Tracks which of a model's tensors rounds have changed since the last push, so that a reply can
// leave out the rest. The model's state mutex guards it.
class Changes {
 public:
  // Adds the tensors that rounds change under `plan`. Call it whenever a plan takes effect.
  void Follow(const Plan& plan, const Snapshot& snapshot);
  // Records that version `number` includes workers' writes (changes made outside the optimizer) to
  // this tensor. `stepped` is true if the round also reduced the tensor, as with a gradient.
  void NoteWrite(uint32_t tensor, uint64_t number, bool stepped);

  // Records that version `number` includes a step of, or a new mean for, these tensors.
  void NoteReduced(std::span<const uint32_t> tensors, uint64_t number);

  // Starts to track the rows of a tensor whose gradient is sparse, unless memory is short.
  void FollowRows(uint32_t tensor, uint64_t width, const Snapshot& current, Account& account);
  // Finds the tracked rows that a step has changed. Await it on the executor.
  Task<absl::Status> NoteStep(Executor& executor, const Snapshot& before, const Snapshot& after);

  // Returns the part of `snapshot` that a worker needs if it already holds version `base`.
  BundleView Since(const std::optional<Version>& base, const Snapshot& snapshot);
  // The same, with only the changed rows of the tensors in `names`. Unless that is empty,
  // `snapshot` must be complete.
  BundleView RowsSince(const std::optional<Version>& base, const Snapshot& snapshot,
                       std::span<const std::string> names, Account& account);

 private:
  struct Write {
    uint64_t number;
    bool stepped;
  };

  // The parameters and reducible buffers of every plan since the last push.
  std::shared_ptr<const Selection> planned_;
  // For a model with fragments: the number of a version in which each tensor last changed, or of a
  // later one. Otherwise it is empty.
  std::vector<uint64_t> reduced_in_;
  // The last write to each tensor.
  std::map<uint32_t, Write> writes_;
  // The tensor lists of the last view that included writes or left out a fragment. Equal views
  // share these objects, which lets them share one encoded copy of the data.
  std::shared_ptr<const Selection> last_selection_;
  std::shared_ptr<const Selection> last_exact_;
  std::map<uint32_t, ChangedRows> rows_;
  // The last view of rows, which the callers of one round share. It keeps no version alive.
  struct LastRows {
    // The numbers of the versions that it leads from and to, and the tensors that were asked for.
    std::tuple<uint64_t, uint64_t, std::set<uint32_t>> key;
    std::weak_ptr<SharedBundle> bundle;
    std::shared_ptr<const Selection> selection;
    std::shared_ptr<const Selection> exact;
  };
  LastRows last_rows_;
};

}  // namespace gradwire::server
