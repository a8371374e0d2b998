#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/bundle_reader.h"
#include "gradwire/client.h"
#include "gradwire/v1/tensor.pb.h"

namespace gradwire::internal {

// A caller's tensors, checked, to receive into.
struct Targets {
  static absl::StatusOr<Targets> Of(std::span<const MutableTensorView> tensors);

  Layout layout;
  std::vector<std::span<std::byte>> bytes;
};

// A bundle on its way down, decoded straight to where it belongs.
class Incoming {
 public:
  // Into new memory.
  explicit Incoming(BufferPool pool) : pool_(std::move(pool)) {}
  // Nothing is written unless every tensor has a target and, with `fill_all`, the reverse.
  Incoming(const Targets& targets, bool fill_all) : targets_(&targets), fill_all_(fill_all) {}

  // Into the targets that `choose` gives for the bundle's specs.
  using Chooser = std::function<absl::StatusOr<Targets>(const Layout&)>;
  explicit Incoming(Chooser choose) : choose_(std::move(choose)), fill_all_(true) {}

  void set_progress(Progress progress) { progress_ = std::move(progress); }
  absl::Status Add(const v1::TensorChunk& chunk);
  bool complete() const { return complete_; }
  // Those in new memory.
  std::vector<Tensor> TakeTensors() { return std::move(tensors_); }

 private:
  void Allocate(const BufferPool& pool);
  absl::Status MatchToTargets();

  std::optional<BufferPool> pool_;
  Chooser choose_;
  Targets chosen_;
  Progress progress_;
  uint64_t received_ = 0;
  const Targets* targets_ = nullptr;
  bool fill_all_ = false;
  Layout layout_;
  std::vector<std::span<std::byte>> places_;
  std::vector<Tensor> tensors_;
  std::optional<BundleReader> reader_;
  bool complete_ = false;
};

}  // namespace gradwire::internal
