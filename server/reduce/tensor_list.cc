#include "server/reduce/tensor_list.h"

#include <cstring>
#include <functional>
#include <numeric>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/reduce/sweep.h"

namespace gradwire::server {

TensorList ListOf(Bundle bundle) {
  const std::shared_ptr<const Layout> layout = bundle.layout;
  const auto tensors = std::make_shared<std::vector<Buffer>>(std::move(bundle.tensors));
  return {tensors->size(), [layout](size_t i) { return (*layout)[i].spec; },
          [tensors](size_t i, uint64_t offset, size_t size, std::byte* to) {
            if (size > 0) std::memcpy(to, (*tensors)[i].get() + offset, size);
          }};
}

uint64_t PlainBytes(const TensorSpec& spec) {
  return std::accumulate(spec.shape.begin(), spec.shape.end(), SizeOf(spec.dtype),
                         std::multiplies());
}

absl::StatusOr<std::shared_ptr<const Layout>> LayoutOf(const TensorList& tensors) {
  auto layout = std::make_shared<Layout>();
  for (size_t i = 0; i < tensors.size; ++i) GW_RETURN_IF_ERROR(layout->Add(tensors.spec(i)));
  return layout;
}

absl::StatusOr<Bundle> AllocateCopy(Environment& environment, std::shared_ptr<const Layout> layout,
                                    std::string_view of_what) {
  // Do not wait for memory. The open round may hold it, and would need the state mutex to free it.
  std::optional<Reservation> room =
      environment.memory.general().TryReserve(layout->plain_bytes() + layout->footprint());
  if (!room) {
    return Error(Reason::kMemoryFull, "a copy of ", of_what, " needs ",
                 FormatBytes(layout->plain_bytes()),
                 ": ask between rounds, or raise the server's --memory-limit");
  }
  Bundle copy{std::move(layout)};
  GW_RETURN_IF_ERROR(CatchAsStatus([&] {
    for (const Layout::Entry& entry : *copy.layout)
      copy.tensors.push_back(room->Allocate(entry.plain_bytes()));
  }));
  // The rest of the reservation accounts for the specs, so it must live as long as the layout.
  const auto held =
      std::make_shared<std::pair<decltype(layout), Reservation>>(copy.layout, *std::move(room));
  copy.layout = {held, held->first.get()};
  return copy;
}

Task<absl::StatusOr<Bundle>> CopyOf(Environment& environment, const TensorList& tensors,
                                    std::string_view of_what) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> layout, LayoutOf(tensors));
  GW_CO_ASSIGN_OR_RETURN(Bundle copy, AllocateCopy(environment, layout, of_what));
  GW_CO_RETURN_IF_ERROR(co_await Sweep(environment.executor, tensors.size, [&](size_t i) {
    tensors.read(i, 0, (*layout)[i].plain_bytes(), copy.tensors[i].get());
  }));
  co_return copy;
}

Task<bool> ReadFromCopy(Environment& environment, TensorList& tensors) {
  const auto offsets = std::make_shared<std::vector<uint64_t>>(tensors.size + 1);
  const auto size_of = [&](size_t i) { return PlainBytes(tensors.spec(i)); };
  constexpr uint64_t kAlignment = 16;
  for (size_t i = 0; i < tensors.size; ++i)
    (*offsets)[i + 1] = (*offsets)[i] + (size_of(i) + kAlignment - 1) / kAlignment * kAlignment;
  std::optional<Reservation> room = environment.memory.general().TryReserve(offsets->back());
  Buffer block;
  if (!room || !CatchAsStatus([&] { block = room->Allocate(offsets->back()); }).ok())
    co_return false;
  const absl::Status copied = co_await Sweep(environment.executor, tensors.size, [&](size_t i) {
    tensors.read(i, 0, size_of(i), block.get() + (*offsets)[i]);
  });
  if (!copied.ok()) co_return false;
  tensors.read = [block, offsets](size_t i, uint64_t offset, size_t size, std::byte* to) {
    std::memcpy(to, block.get() + (*offsets)[i] + offset, size);
  };
  co_return true;
}

}  // namespace gradwire::server
