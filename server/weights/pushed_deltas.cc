#include "server/weights/pushed_deltas.h"

#include <algorithm>
#include <new>

#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "common/tensor/delta_specs.h"
#include "gradwire/error.h"
#include "server/runtime/parallel.h"

namespace gradwire::server {
namespace {

bool HasChanges(const Layout::Entry& sent) {
  return sent.is_sparse() && sent.plain_bytes() > kDeltaHeaderBytes;
}

absl::Status DeltaMismatch(const TensorSpec& spec, std::string_view why) {
  return Error(Reason::kDeltaMismatch, "the delta of ", Quoted(spec.name), " ", why,
               ", so nothing was published: push the whole tensor");
}

// Returns the index of the tensor in `base` whose bytes the delta of `dense` applies to.
absl::StatusOr<uint32_t> FindBase(const Snapshot* base, const TensorSpec& dense) {
  const std::optional<uint32_t> index =
      base != nullptr ? base->layout().Find(dense.name) : std::nullopt;
  if (!index) return DeltaMismatch(dense, "is for a tensor that the server does not have");
  const Layout::Entry& held = base->layout()[*index];
  if (held.spec.dtype == dense.dtype && held.spec.shape == dense.shape &&
      held.spec.part == dense.part) {
    return held.owner;
  }
  return DeltaMismatch(dense, absl::StrCat("is for ", FormatType(dense), ", and the server has ",
                                           FormatType(held.spec)));
}

// Returns whether the delta makes a tensor with its checksum. `after` is null if it has no changes.
absl::StatusOr<bool> Expand(const DeltaBase& base, uint32_t index, ByteSpan delta,
                            std::byte* after) {
  const Layout::Entry& tensor = base.snapshot->layout()[index];
  const DataType dtype = tensor.spec.dtype;
  const ByteSpan before(base.snapshot->bundle->contents().tensors[index].get(),
                        tensor.plain_bytes());
  if (after != nullptr) return ExpandDelta(dtype, before, delta, after);
  const DeltaReader reader(dtype, before.size(), delta);
  GW_RETURN_IF_ERROR(reader.status());
  return reader.checksum() ==
         (base.log ? base.log->ChecksumIn(*base.snapshot, index) : TensorChecksum(dtype, before));
}

}  // namespace

uint64_t BytesToExpand(const Layout& sent) {
  if (!sent.has_sparse()) return 0;
  uint64_t total = sent.footprint();
  for (const Layout::Entry& entry : sent) {
    if (!HasChanges(entry)) continue;
    const TensorSpec dense = DenseSpec(entry.spec);
    const uint64_t bytes = DenseElements(dense) * SizeOf(dense.dtype);
    total = std::min(total + bytes, kMaxBundleBytes);
  }
  return total;
}

Task<absl::StatusOr<Bundle>> ExpandDeltas(Executor& executor, const Bundle& sent, DeltaBase base,
                                          Reservation& reservation, BufferPool pool) {
  GW_CO_ASSIGN_OR_RETURN(Layout dense, DenseLayout(*sent.layout));
  Bundle whole{std::make_shared<const Layout>(std::move(dense)), sent.tensors};
  // The index of each delta in `sent`, and that of its tensor in `base`.
  std::vector<std::pair<uint32_t, uint32_t>> deltas;
  for (const Layout::Entry& entry : *sent.layout) {
    if (!entry.is_sparse() || entry.is_alias()) continue;
    const Layout::Entry& tensor = (*whole.layout)[entry.owner];
    GW_CO_ASSIGN_OR_RETURN(const uint32_t old, FindBase(base.snapshot.get(), tensor.spec));
    deltas.emplace_back(entry.owner, old);
    try {
      whole.tensors[entry.owner] = HasChanges(entry)
                                       ? reservation.Allocate(tensor.plain_bytes(), pool)
                                       : base.snapshot->bundle->contents().tensors[old];
    } catch (const std::bad_alloc&) {
      co_return OutOfMemory();
    }
  }
  const auto expand = [&](size_t piece) {
    const auto [index, old] = deltas[piece];
    const Layout::Entry& entry = (*sent.layout)[index];
    const absl::StatusOr<bool> matches =
        Expand(base, old, {sent.tensors[index].get(), entry.plain_bytes()},
               HasChanges(entry) ? whole.tensors[index].get() : nullptr);
    if (!matches.ok()) return BadDelta(entry.spec, matches.status());
    if (*matches) return absl::OkStatus();
    return DeltaMismatch(entry.spec, absl::StrCat("does not give its checksum on version ",
                                                  base.snapshot->info.version.number));
  };
  GW_CO_RETURN_IF_ERROR(co_await RunInParallel(executor, deltas.size(), 1, expand));
  co_return whole;
}

}  // namespace gradwire::server
