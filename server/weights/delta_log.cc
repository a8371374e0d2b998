#include "server/weights/delta_log.h"

#include <algorithm>

#include "common/base/status_macros.h"
#include "common/codec/checksum.h"
#include "common/tensor/delta_specs.h"
#include "server/runtime/parallel.h"

namespace gradwire::server {
namespace {

// A tensor keeps at most this many deltas, and beyond its newest, only as many as fit in this
// fraction of its own size.
constexpr size_t kMaxChain = 64;
constexpr uint64_t kTensorBytesPerChainByte = 4;
// The memory that a stored delta takes beside its bytes.
constexpr uint64_t kBytesBesideDelta = 256;
constexpr size_t kMaxReplies = 8;

// Returns the tensor of `layout` that `tensor` can be a later version of.
std::optional<uint32_t> FindEarlier(const Layout& layout, const Layout::Entry& tensor) {
  const bool is_own = tensor.owner < layout.size() && &layout[tensor.owner] == &tensor;
  if (is_own) return tensor.owner;
  const std::optional<uint32_t> index = layout.Find(tensor.spec.name);
  return index && layout[*index].spec == tensor.spec ? index : std::nullopt;
}

bool CanHaveDelta(const Layout::Entry& tensor) { return tensor.plain_bytes() > kDeltaHeaderBytes; }

// Returns the delta that a push sent for `tensor`, or no bytes if it sent none worth keeping.
ByteSpan SentDelta(const Bundle* sent, const Layout::Entry& tensor) {
  const std::optional<uint32_t> index =
      sent != nullptr ? sent->layout->Find(tensor.spec.name) : std::nullopt;
  if (!index || !(*sent->layout)[*index].is_sparse()) return {};
  const uint64_t size = (*sent->layout)[*index].plain_bytes();
  return {sent->tensors[*index].get(), size <= tensor.plain_bytes() / 2 ? size : 0};
}

// Reserves the memory in which a delta is made, before its size is known.
std::optional<Reservation> ReserveToPack(MemoryBudget& memory, const Layout::Entry& tensor) {
  return memory.general().TryReserve(tensor.plain_bytes() / 2);
}

}  // namespace

DeltaLog::DeltaLog(Executor& executor, MemoryBudget& memory, const Snapshot& newest)
    : executor_(executor),
      memory_(memory),
      newest_(newest.info.version.number),
      layout_(newest.bundle->contents().layout),
      entries_(layout_->size()),
      oldest_(newest_),
      replying_(executor) {}

Task<std::shared_ptr<DeltaLog>> DeltaLog::After(Executor& executor, MemoryBudget& memory,
                                                std::shared_ptr<const DeltaLog> earlier,
                                                Change change) {
  auto log = std::make_shared<DeltaLog>(executor, memory, change.after);
  const Bundle& before = change.before.bundle->contents();
  const Bundle& after = change.after.bundle->contents();
  const uint64_t previous = change.before.info.version.number;
  // The tensors that have new memory, each with its index in `before`.
  std::vector<std::pair<uint32_t, uint32_t>> changed;
  for (uint32_t index = 0; index < after.layout->size(); ++index) {
    const Layout::Entry& tensor = (*after.layout)[index];
    Entry& entry = log->entries_[index];
    entry.since = log->newest_;
    const std::optional<uint32_t> old =
        CanHaveDelta(tensor) ? FindEarlier(*before.layout, tensor) : std::nullopt;
    if (!old) continue;
    const bool is_same = before.tensors[*old] == after.tensors[index];
    if (!is_same && !change.keeps_deltas) continue;
    if (!is_same) changed.emplace_back(index, *old);
    const Entry* known = earlier ? earlier->Find((*before.layout)[*old], previous) : nullptr;
    entry.since = previous;
    if (known == nullptr) continue;
    entry.since =
        known->chain && !change.keeps_deltas ? known->chain->back().version : known->since;
    if (change.keeps_deltas) entry.chain = known->chain;
    if (is_same) entry.checksum = known->checksum.load();
  }

  const auto record = [&](size_t piece) {
    const auto [index, old] = changed[piece];
    const Layout::Entry& tensor = (*after.layout)[index];
    const ByteSpan sent = SentDelta(change.sent, tensor);
    log->Extend(log->entries_[index], tensor,
                sent.empty()
                    ? log->Compare(tensor, before.tensors[old].get(), after.tensors[index].get())
                    : log->Store(sent, log->newest_));
    return absl::OkStatus();
  };
  if (!(co_await RunInParallel(executor, changed.size(), 1, record)).ok()) co_return nullptr;
  for (const Entry& entry : log->entries_) log->oldest_ = std::min(log->oldest_, entry.since);
  co_return log;
}

const DeltaLog::Entry* DeltaLog::Find(const Layout::Entry& tensor, uint64_t number) const {
  const std::optional<uint32_t> index = FindEarlier(*layout_, tensor);
  if (!index || number < entries_[*index].since || number > newest_) return nullptr;
  return &entries_[*index];
}

DeltaLog::Delta DeltaLog::Store(ByteSpan bytes, uint64_t version) const {
  std::optional<Reservation> room = memory_.general().TryReserve(bytes.size() + kBytesBesideDelta);
  if (!room) return {};
  // The pool is no help here, because it reuses only blocks of the same size.
  const auto stored = std::make_shared<std::pair<Reservation, std::vector<std::byte>>>(
      *std::move(room), std::vector(bytes.begin(), bytes.end()));
  return {{stored, stored->second.data()}, bytes.size(), version};
}

DeltaLog::Delta DeltaLog::Compare(const Layout::Entry& tensor, const std::byte* before,
                                  const std::byte* after) const {
  const uint64_t size = tensor.plain_bytes();
  std::optional<Reservation> room = ReserveToPack(memory_, tensor);
  const std::optional<std::string> delta =
      room ? MakeDelta(tensor.spec.dtype, {before, size}, {after, size}) : std::nullopt;
  return delta ? Store(BytesOf(*delta), newest_) : Delta();
}

void DeltaLog::Extend(Entry& entry, const Layout::Entry& tensor, Delta delta) const {
  if (!delta.memory) {
    entry.since = newest_;
    entry.chain.reset();
    return;
  }
  entry.checksum = DeltaReader(tensor.spec.dtype, tensor.plain_bytes(), delta.bytes()).checksum();
  if (delta.size == kDeltaHeaderBytes) return;
  Chain chain = entry.chain ? *entry.chain : Chain();
  chain.push_back(std::move(delta));
  uint64_t bytes = 0;
  for (const Delta& each : chain) bytes += each.size;
  while (chain.size() > kMaxChain ||
         (chain.size() > 1 && bytes * kTensorBytesPerChainByte > tensor.plain_bytes())) {
    entry.since = chain.front().version;
    bytes -= chain.front().size;
    chain.erase(chain.begin());
  }
  entry.chain = std::make_shared<const Chain>(std::move(chain));
}

uint64_t DeltaLog::ChecksumIn(const Snapshot& snapshot, uint32_t index) const {
  const Layout::Entry& tensor = snapshot.layout()[index];
  const uint64_t number = snapshot.info.version.number;
  const Entry* entry = Find(tensor, number);
  const bool is_newest =
      entry != nullptr && (!entry->chain || entry->chain->back().version <= number);
  if (is_newest && entry->checksum != 0) return entry->checksum;
  const uint64_t checksum = TensorChecksum(
      tensor.spec.dtype, {snapshot.bundle->contents().tensors[index].get(), tensor.plain_bytes()});
  if (is_newest) entry->checksum = checksum;
  return checksum;
}

DeltaLog::Delta DeltaLog::DeltaOf(const Snapshot& target, uint32_t index, uint64_t base) const {
  const Layout::Entry& tensor = target.layout()[index];
  const uint64_t number = target.info.version.number;
  const Entry* entry = CanHaveDelta(tensor) ? Find(tensor, base) : nullptr;
  if (entry == nullptr) return {};
  std::vector<ByteSpan> steps;
  const Delta* last = nullptr;
  for (size_t i = 0; entry->chain && i < entry->chain->size(); ++i) {
    const Delta& step = (*entry->chain)[i];
    if (step.version <= base || step.version > number) continue;
    steps.push_back(step.bytes());
    last = &step;
  }
  if (last == nullptr) return Store(BytesOf(EmptyDelta(ChecksumIn(target, index))), number);
  if (steps.size() == 1) return *last;
  const std::optional<Reservation> room = ReserveToPack(memory_, tensor);
  const std::optional<std::string> merged =
      room ? MergeDeltas(tensor.spec.dtype, tensor.plain_bytes(), steps) : std::nullopt;
  return merged ? Store(BytesOf(*merged), number) : Delta();
}

Future<absl::StatusOr<std::shared_ptr<SharedBundle>>> DeltaLog::Since(uint64_t base,
                                                                      SnapshotPtr target) {
  Future<absl::StatusOr<std::shared_ptr<SharedBundle>>> future;
  const uint64_t number = target->info.version.number;
  if (base < oldest_ || base > number || number > newest_) {
    future.promise().Set(std::shared_ptr<SharedBundle>());
  } else {
    LockAndReply(shared_from_this(), base, std::move(target), future.promise());
  }
  return future;
}

Detached DeltaLog::LockAndReply(std::shared_ptr<DeltaLog> /*self*/, uint64_t base,
                                SnapshotPtr target,
                                Promise<absl::StatusOr<std::shared_ptr<SharedBundle>>> promise) {
  co_await ResumeOn(executor_);
  const AsyncMutex::Guard guard = co_await replying_.Lock();
  const uint64_t number = target->info.version.number;
  for (const Reply& reply : replies_) {
    if (reply.base == base && reply.target == number) co_return promise.Set(reply.bundle);
  }
  if (promise.abandoned()) co_return;
  if (replies_.size() == kMaxReplies) replies_.pop_front();
  std::shared_ptr<SharedBundle> bundle = co_await MakeReply(base, *target);
  if (bundle) replies_.push_back({base, number, bundle});
  promise.Set(std::move(bundle));
}

Task<std::shared_ptr<SharedBundle>> DeltaLog::MakeReply(uint64_t base, const Snapshot& target) {
  const Bundle& whole = target.bundle->contents();
  std::optional<Reservation> room = memory_.general().TryReserve(whole.layout->footprint());
  if (!room) co_return nullptr;
  std::vector<Delta> deltas(whole.layout->size());
  const auto find = [&](size_t index) {
    deltas[index] = DeltaOf(target, static_cast<uint32_t>(index), base);
    return absl::OkStatus();
  };
  if (!(co_await RunInParallel(executor_, deltas.size(), 1, find)).ok()) co_return nullptr;

  auto layout = std::make_shared<Layout>();
  std::vector<Buffer> tensors = whole.tensors;
  for (const Layout::Entry& tensor : *whole.layout) {
    const Delta& delta = deltas[tensor.owner];
    if (delta.memory && !tensor.is_alias()) tensors[tensor.owner] = delta.memory;
    if (!layout->Add(delta.memory ? DeltaSpec(tensor.spec, delta.size) : tensor.spec).ok())
      co_return nullptr;
  }
  if (!layout->has_sparse()) co_return nullptr;
  const auto reply = std::make_shared<std::pair<Reservation, SharedBundle>>(
      *std::move(room), Bundle{std::move(layout), std::move(tensors)});
  reply->second.Finish();
  co_return std::shared_ptr<SharedBundle>(reply, &reply->second);
}

}  // namespace gradwire::server
