#include "server/reduce/checkpoint.h"

#include <cstring>

#include "common/base/status_macros.h"

namespace gradwire::server {

std::vector<LazyTensor> LazyTensorsOf(const Bundle& bundle) {
  std::vector<LazyTensor> tensors;
  tensors.reserve(bundle.tensors.size());
  for (size_t i = 0; i < bundle.tensors.size(); ++i) {
    tensors.push_back({(*bundle.layout)[i].spec,
                       [bytes = bundle.tensors[i]](uint64_t offset, size_t size, std::byte* to) {
                         std::memcpy(to, bytes.get() + offset, size);
                       }});
  }
  return tensors;
}

absl::StatusOr<std::shared_ptr<const Layout>> LayoutOf(std::span<const LazyTensor> tensors) {
  auto layout = std::make_shared<Layout>();
  for (const LazyTensor& tensor : tensors) GW_RETURN_IF_ERROR(layout->Add(tensor.spec));
  return layout;
}

}  // namespace gradwire::server
