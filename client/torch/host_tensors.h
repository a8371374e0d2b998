// Presents torch tensors as the plain byte views that gradwire/client.h takes. Used by the
// functions in gradwire/torch.h and by TorchOptimizer.
#pragma once

#include <vector>

#include "gradwire/torch.h"

namespace gradwire::internal {

at::ScalarType ScalarTypeOf(DataType dtype);

// Gives row-major host memory for a list of torch tensors. A contiguous CPU tensor is used in
// place, and any other tensor gets a host copy.
class HostTensors {
 public:
  // Makes the views, and fills the host copies with the tensors' values. With `find_ties`, tensors
  // that are the same view of the same memory become aliases. Pass false for gradients, which are
  // never tied even though autograd may give two of them the same memory. They may also be sparse,
  // and then get two views each.
  static absl::StatusOr<HostTensors> Of(const NamedTensors& tensors, bool find_ties = true);

  // These return the same views: writable ones to receive into, and read-only ones to send.
  const std::vector<MutableTensorView>& targets() const { return views_; }
  std::vector<TensorView> sources() const { return {views_.begin(), views_.end()}; }

  // Refreshes the host copies from the tensors. A tensor whose storage was replaced, as by
  // torch::load, is first moved back into its original memory with its new values. Returns true if
  // any was. Fails if a tensor's type, shape or device has changed.
  absl::StatusOr<bool> Read() const;
  // Copies the values in the host copies back into the tensors.
  void WriteBack() const;

 private:
  struct Pair {
    at::Tensor tensor;
    // The memory that the tensor had in Of(). This reference keeps it alive.
    at::Tensor original;
    at::Tensor host;
  };

  absl::Status AddRows(const NamedTensor& named);
  void Add(TensorSpec spec, const at::Tensor& tensor);

  std::vector<MutableTensorView> views_;
  std::vector<Pair> pairs_;
};

}  // namespace gradwire::internal
