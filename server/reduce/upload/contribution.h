// A contribution is what one worker sends to one round. This file defines it, along with the checks
// that Trainer and Group run before they accept one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/bundle_reader.h"
#include "gradwire/training.h"
#include "server/reduce/upload/upload_progress.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/request_log.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// The request that a contribution came in, with its weight and metrics.
struct Contributor : RequestId {
  double weight = 1;
  Metrics metrics;
};

// Validates the worker's name, the weight and the metrics.
absl::Status CheckContributor(const Contributor& contributor);

// Returns true if `sent` is a write rather than a gradient. A write is named "value/NAME", and
// holds values that the worker itself assigned to the model's tensor NAME, as by clamping it.
bool IsWrite(const TensorSpec& sent, const Layout& model);

// Fails if the tensor can be stored but not summed.
absl::Status CheckReducible(const TensorSpec& spec);

// The rows of one sparse tensor, still in their wire encoding.
struct SentRows {
  std::span<const int64_t> indices() const {
    return {reinterpret_cast<const int64_t*>(index_bytes.get()), count};
  }

  uint32_t place = 0;
  Format format;
  uint64_t count = 0;
  uint64_t width = 0;
  Buffer index_bytes;
  Buffer values;
  // True if they arrived as a top-k tensor.
  bool was_topk = false;
};

// One worker's tensors for one round. They are staged, which means kept in their wire encoding,
// until the round needs them.
struct Contribution {
  // The value in `places` for a tensor that the round does not use.
  static constexpr uint32_t kNowhere = UINT32_MAX;

  // Returns the memory needed to stage a bundle with this layout.
  static uint64_t BytesToStage(const Layout& sent);

  // Returns true if the contribution is included in the round's sums. One that is not still fills a
  // seat in the round.
  bool counts() const { return who.weight > 0 && fault.empty(); }
  // Returns kWhole unless the contribution was seated during its upload.
  UploadProgress::State upload_state() const {
    return progress ? progress->status().state : UploadProgress::State::kWhole;
  }
  bool lost() const { return upload_state() == UploadProgress::State::kLost; }
  // Fails if a sparse tensor has a wrong index. Call it once the tensors are staged.
  absl::Status CheckIndices() const;
  // Moves the sparse tensors that have a place from `sent` to `rows`.
  void SeparateRows();
  // Frees the tensors and their reservation. The other fields stay valid.
  void DropTensors();
  // The same, except for `rows`, which a fold may have to keep as they are.
  void DropAllButRows();

  Contributor who;
  // The optimizer settings sent with a step, if any.
  std::vector<ParameterGroup> groups;
  // The worker's own count of the rounds that it has been in, or 0 if it sent none.
  uint64_t seniority = 0;
  Schedule schedule;
  // If the workers step, a checksum of the weights that the gradients were computed on.
  uint64_t checksum = 0;
  Bundle sent;
  Reservation reservation;
  // The layout that the round sums into, and each sent tensor's index in that layout. An all-reduce
  // leaves `result_layout` null, and gets its `places` only when it takes its seat.
  std::shared_ptr<const Layout> result_layout;
  std::vector<uint32_t> places;
  // The worker's writes, each with its place. They are moved out of `sent` when the contribution
  // takes its seat.
  std::vector<std::pair<uint32_t, Buffer>> writes;
  // The sparse tensors, which are moved out of `sent` at the same time.
  std::vector<SentRows> rows;
  // Why the values cannot be used, such as a NaN. Empty if they can be used.
  std::string fault;
  // The largest magnitude in the sent tensors, not counting buffers.
  double peak = 0;
  // Set if the contribution took its seat during its upload (overlap). `fault` and `peak` are then
  // meaningless.
  std::shared_ptr<UploadProgress> progress;
  // How many versions a step's gradient was behind the model when it arrived, if that is known.
  std::optional<uint64_t> staleness;
  // The indices in `sent`, ascending, of the rows that arrived as top-k tensors.
  std::vector<uint32_t> unpacked;
  // True if the contribution counts only once its sender has confirmed it. It is then always seated
  // during its upload, which stays unfinished until the confirmation.
  bool provisional = false;
  // True if the worker may only contribute: see limited_workers.h. Its `groups` are then moved to
  // `unheeded_groups`.
  bool contributes_only = false;
  std::vector<ParameterGroup> unheeded_groups;
};

}  // namespace gradwire::server
