#include "server/weights/model.h"

#include <atomic>

#include "common/base/epochs.h"
#include "common/base/limits.h"
#include "common/base/names.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"
#include "server/weights/merge.h"
#include "server/weights/pushed_deltas.h"

namespace gradwire::server {
namespace {

constexpr size_t kRememberedPushes = 1024;
// The remembered answer to a push omits metadata, a schedule or a list of kept versions that is
// larger than this, to keep the request log small.
constexpr size_t kRememberedMetadataBytes = kKiB;
// A model finds deltas for kVersionsWithDeltas versions after a reader has asked for some. While a
// reader is only likely to ask, it finds them for kVersionsOnTrial: after a reader's first pull,
// and for the pushes that follow the model's creation.
constexpr uint64_t kVersionsWithDeltas = 64;
constexpr uint64_t kVersionsOnTrial = 16;

// Returns a process-wide increasing number. It serves as a revision, and to order retired versions.
uint64_t NextSerial() {
  static std::atomic<uint64_t> rank = 0;
  return ++rank;
}

// Returns the answer to remember for retries of the push that published `info`.
ModelInfo AnswerOf(ModelInfo info) {
  if (SizeOf(info.metadata) > kRememberedMetadataBytes) info.metadata.clear();
  if (SizeOf(info.schedule) > kRememberedMetadataBytes) info.schedule.clear();
  if (info.kept_versions.size() * sizeof(uint64_t) > kRememberedMetadataBytes)
    info.kept_versions = {info.version.number};
  return info;
}

void SetPosition(const PushOrder& order, ModelInfo& info) {
  if (!order.position) return;
  info.steps = order.position->steps;
  info.schedule = order.position->schedule;
}

// Returns the size of the tensors in `pushed` that do not share their memory with `base`.
uint64_t NewBytes(const Bundle& pushed, const Snapshot* base) {
  uint64_t bytes = 0;
  for (const Layout::Entry& entry : *pushed.layout) {
    const std::optional<uint32_t> old =
        base != nullptr ? base->layout().Find(entry.spec.name) : std::nullopt;
    if (!old || base->bundle->contents().tensors[*old] != pushed.tensors[entry.owner])
      bytes += entry.plain_bytes();
  }
  return bytes;
}

}  // namespace

absl::Status ModelNotFound(std::string_view name) {
  return Error(Reason::kModelNotFound, "there is no model ", Quoted(name),
               ": check the name with `gradwire status`, or push it first (Weights.Push)");
}

Model::Model(std::string name, Executor& executor, MemoryBudget& memory, Waker on_change)
    : name_(std::move(name)),
      executor_(executor),
      memory_(memory),
      account_(memory.NewAccount()),
      on_change_(std::move(on_change)),
      state_mutex_(executor),
      readers_(memory),
      pushes_(kRememberedPushes, memory, 2 * kRememberedMetadataBytes) {}

SnapshotPtr Model::current() const {
  absl::MutexLock lock(mutex_);
  return kept_.empty() ? nullptr : kept_.back();
}

Model::Kept Model::kept() const {
  absl::MutexLock lock(mutex_);
  return kept_;
}

SnapshotPtr Model::FindKept(const Version& version) const {
  absl::MutexLock lock(mutex_);
  const auto found =
      std::ranges::find_if(kept_, [&](const auto& kept) { return kept->Is(version); });
  return found == kept_.end() ? nullptr : *found;
}

absl::StatusOr<std::optional<PushResult>> Model::ResultWithoutUpload(const PushOrder& order) const {
  absl::MutexLock lock(mutex_);
  GW_ASSIGN_OR_RETURN(const ModelInfo* first, pushes_.Find(order.request));
  if (first != nullptr) return PushResult{true, *first};
  if (!order.expected || kept_.empty() || kept_.back()->Is(*order.expected)) return std::nullopt;
  return PushResult{false, kept_.back()->info};
}

std::optional<uint64_t> Model::OldestRetired() {
  absl::MutexLock lock(mutex_);
  std::erase_if(retired_, [](const Retired& retired) { return retired.bundle.expired(); });
  if (retired_.empty()) return std::nullopt;
  return retired_.front().rank;
}

std::vector<uint64_t> Model::RetiredNumbers() const {
  std::vector<uint64_t> numbers;
  absl::MutexLock lock(mutex_);
  for (const Retired& retired : retired_) {
    if (!retired.bundle.expired() && numbers.size() < kMaxKeptVersions)
      numbers.push_back(retired.number);
  }
  return numbers;
}

void Model::CutOffOldestRetired() {
  std::shared_ptr<SharedBundle> bundle;
  {
    absl::MutexLock lock(mutex_);
    if (retired_.empty()) return;
    bundle = retired_.front().bundle.lock();
    retired_.pop_front();
  }
  if (!bundle) return;
  bundle->Withdraw(Error(Reason::kReaderTooSlow, "this version of ", Quoted(name_),
                         " is no longer kept and its memory was needed: pull again, push with a "
                         "higher keep_versions, or raise the server's --memory-limit"));
}

void Model::DropEncodings() {
  if (const SnapshotPtr snapshot = current()) snapshot->bundle->DropEncodings();
}

std::shared_ptr<DeltaLog> Model::delta_log() const {
  absl::MutexLock lock(log_mutex_);
  return delta_log_;
}

void Model::DropDeltaLog() {
  std::shared_ptr<DeltaLog> dropped;
  absl::MutexLock lock(log_mutex_);
  dropped.swap(delta_log_);
}

void Model::ExpectDeltaReader(const std::string& worker, uint64_t base) {
  // A known reader that again names no version keeps none, and so has no use for deltas.
  if (base == 0 && readers_.Has(worker)) return;
  absl::MutexLock lock(mutex_);
  if (kept_.empty()) return;
  deltas_wanted_until_ =
      std::max(deltas_wanted_until_, kept_.back()->info.version.number +
                                         (base > 0 ? kVersionsWithDeltas : kVersionsOnTrial));
}

Task<absl::Status> Model::LogChanges(const Snapshot& next, const Bundle* sent) {
  const SnapshotPtr before = current();
  const uint64_t number = next.info.version.number;
  bool keeps_deltas = next.pushed_at == number && number <= 1 + kVersionsOnTrial;
  bool has_had_reader = false;
  {
    absl::MutexLock lock(mutex_);
    keeps_deltas |= number <= deltas_wanted_until_;
    has_had_reader = deltas_wanted_until_ > 0;
  }
  std::shared_ptr<DeltaLog> log;
  if (before && (keeps_deltas || has_had_reader || sent != nullptr)) {
    const DeltaLog::Change change{*before, next, sent, keeps_deltas};
    log = co_await DeltaLog::After(executor_, memory_, delta_log(), change);
  }
  absl::MutexLock lock(log_mutex_);
  delta_log_.swap(log);
  co_return absl::OkStatus();
}

Task<absl::StatusOr<PushResult>> Model::Push(const PushOrder& order, Bundle bundle,
                                             Reservation reservation, size_t max_tensors,
                                             const Saver& save) {
  GW_CO_ASSIGN_OR_RETURN(std::optional<PushResult> answer, ResultWithoutUpload(order));
  if (answer) co_return *std::move(answer);
  std::optional<Bundle> sent;
  if (bundle.layout->has_sparse()) {
    const Bundle& deltas = sent.emplace(std::move(bundle));
    const DeltaBase base{current(), delta_log()};
    GW_CO_ASSIGN_OR_RETURN(bundle, co_await ExpandDeltas(executor_, deltas, base, reservation,
                                                         memory_.PoolForModel(name_)));
  }
  GW_CO_ASSIGN_OR_RETURN(Pending pending, DraftPush(order, std::move(bundle), max_tensors));
  reservation.MoveTo(account_);

  // Run every check that can refuse the push before writing it to disk, and write it to disk before
  // any reader can see it.
  Kept after = KeptAfter(pending.snapshot);
  const size_t keep = pending.saved.keep;
  const Floor before = FloorFor(kept(), keep_, round_bytes_);
  uint64_t round_bytes = 0;
  const auto reserve = [&](uint64_t bytes) {
    const Floor floor = FloorFor(after, keep, round_bytes = bytes);
    return floor.total > before.total ? SetFloor(floor) : absl::OkStatus();
  };
  const std::shared_ptr<Observer> observer = observer_.lock();
  GW_CO_RETURN_IF_ERROR(observer ? observer->OnDraft(*pending.snapshot, reserve) : reserve(0));
  if (absl::Status status = co_await SaveAhead(pending, order.request, save); !status.ok()) {
    SetFloor(before).IgnoreError();
    if (observer) observer->OnDiscard();
    co_return status;
  }
  (co_await LogChanges(*pending.snapshot, sent ? &*sent : nullptr)).IgnoreError();
  SetFloor(after, keep, round_bytes).IgnoreError();
  Install(std::move(after), order.request, pending.saved.revision);
  if (observer) observer->OnPush(pending.snapshot, *pending.pushed);
  co_return PushResult{true, pending.snapshot->info};
}

absl::StatusOr<Model::Pending> Model::DraftPush(const PushOrder& order, Bundle bundle,
                                                size_t max_tensors) {
  const SnapshotPtr base = current();
  if (!base && order.expected && order.expected->number != 0) return ModelNotFound(name_);

  if (base && !observer_.expired()) {
    // The model's workers send their buffers marked as such. If a push cleared the marks, all their
    // steps would be refused.
    GW_ASSIGN_OR_RETURN(bundle.layout, KeepBuffers(base->layout(), bundle.layout));
  }
  const std::shared_ptr<const Layout> pushed = bundle.layout;
  Snapshot next{
      .info = base ? base->info
                   : ModelInfo{.name = name_, .version = {0, RandomId()}, .id = RandomId()},
      .own_bytes = NewBytes(bundle, base.get())};
  if (base && order.partial) {
    GW_ASSIGN_OR_RETURN(bundle, Merge(base->bundle->contents(), bundle));
  } else {
    next.info.metadata.clear();
  }
  for (const auto& [key, value] : order.metadata) next.info.metadata[key] = value;
  GW_RETURN_IF_ERROR(CheckMetadata(next.info.metadata));
  SetPosition(order, next.info);
  if (order.goes_back_to)
    next.info.version.epoch = NextEpoch(next.info.version.epoch, *order.goes_back_to);
  if (bundle.layout->size() > max_tensors) {
    return Error(Reason::kLimitExceeded, "the model would have ", bundle.layout->size(),
                 " tensors: raise the server's --max-tensors, which is ", max_tensors);
  }
  // Reuse the layout object if it is unchanged. Uploads in flight were checked against that object,
  // and stay valid only while the model still uses it.
  if (base && *bundle.layout == base->layout()) bundle.layout = base->bundle->contents().layout;
  next.all = SelectAll(*bundle.layout);
  next.bundle = SharedBundle::Finished(std::move(bundle));
  const uint64_t current = next.info.version.number;
  const std::shared_ptr<Observer> observer = observer_.lock();
  next.pushed_at = order.number > 0 ? order.number
                   : observer       ? observer->NumberAfter(current)
                                    : current + 1;
  next.info.version.number = next.pushed_at - 1;

  const size_t keep = order.keep_versions > 0 ? order.keep_versions : keep_;
  Pending pending = PendingFor(Draft(std::move(next), keep), keep);
  pending.pushed = pushed;
  return pending;
}

Model::Pending Model::PendingFor(SnapshotPtr snapshot, size_t keep) {
  Saved saved{snapshot->info, snapshot->pushed_at, keep, {}, NextSerial()};
  return {shared_from_this(), std::move(saved), std::move(snapshot)};
}

Task<absl::Status> Model::SaveAhead(Pending& pending, const RequestId& request,
                                    const Saver& save) const {
  if (!save) co_return absl::OkStatus();
  {
    absl::MutexLock lock(mutex_);
    pending.saved.pushes = pushes_.Save();
  }
  pending.saved.pushes.entries.push_back(
      {request.key(), request.sender(), request.sequence, AnswerOf(pending.saved.info)});
  co_return co_await save(pending);
}

absl::Status Model::ReserveForRounds(uint64_t round_bytes) {
  return SetFloor(kept(), keep_, round_bytes);
}

SnapshotPtr Model::DraftStep(std::vector<Buffer> tensors, uint64_t own_bytes,
                             const Schedule* schedule) const {
  Snapshot next = *current();
  next.bundle =
      std::make_shared<SharedBundle>(Bundle{next.bundle->contents().layout, std::move(tensors)});
  next.own_bytes = own_bytes;
  ++next.info.steps;
  if (schedule != nullptr) next.info.schedule = *schedule;
  return Draft(std::move(next), keep_);
}

void Model::PublishStep(const SnapshotPtr& next) {
  Kept kept = KeptAfter(next);
  // This version's memory is already reserved, so publish it even if the floor cannot rise. Later
  // rounds then merely have less memory guaranteed.
  SetFloor(kept, keep_, round_bytes_).IgnoreError();
  Install(std::move(kept));
}

Task<absl::Status> Model::UpdatePosition(const PushOrder& order, const Saver& save) {
  Snapshot amended = *current();
  SetPosition(order, amended.info);
  Pending pending = PendingFor(std::make_shared<const Snapshot>(std::move(amended)), keep_);
  GW_CO_RETURN_IF_ERROR(co_await SaveAhead(pending, order.request, save));
  absl::MutexLock lock(mutex_);
  kept_.back() = pending.snapshot;
  pushes_.Add(order.request, AnswerOf(pending.saved.info));
  revision_ = pending.saved.revision;
  on_change_();
  co_return absl::OkStatus();
}

void Model::Renumber(uint64_t number, uint64_t steps) {
  Snapshot next = *current();
  // Each version needs its own SharedBundle, because cutting off a version's slow readers withdraws
  // that object. The tensors are still shared.
  next.bundle = SharedBundle::Finished(next.bundle->contents());
  next.own_bytes = 0;
  next.info.version.number = number - 1;
  next.info.steps = std::max(next.info.steps, steps);
  PublishStep(Draft(std::move(next), keep_));
}

void Model::Delete() {
  deleted_ = true;
  if (const std::shared_ptr<Observer> observer = observer_.lock()) observer->OnDelete();
  DropDeltaLog();
  SetFloor({}, 0, 0).IgnoreError();
  Install({});
}

void Model::NoteChange() {
  revision_ = NextSerial();
  on_change_();
}

Model::Saved Model::Save() const {
  absl::MutexLock lock(mutex_);
  return {kept_.back()->info, kept_.back()->pushed_at, keep_, pushes_.Save(), revision_};
}

absl::Status Model::Restore(const Saved& saved, Bundle bundle, Reservation reservation) {
  Snapshot snapshot{.info = saved.info,
                    .all = SelectAll(*bundle.layout),
                    // A checkpoint does not say which tensors earlier rounds changed, so treat this
                    // version as a push, which may have changed any.
                    .pushed_at = saved.info.version.number,
                    .own_bytes = bundle.layout->plain_bytes()};
  snapshot.info.kept_versions = {saved.info.version.number};
  snapshot.bundle = SharedBundle::Finished(std::move(bundle));
  Kept kept = {std::make_shared<const Snapshot>(std::move(snapshot))};
  reservation.MoveTo(account_);
  GW_RETURN_IF_ERROR(SetFloor(kept, saved.keep, 0));
  Install(std::move(kept));
  absl::MutexLock lock(mutex_);
  pushes_.Restore(saved.pushes);
  return absl::OkStatus();
}

SnapshotPtr Model::Draft(Snapshot next, size_t keep) const {
  ModelInfo& info = next.info;
  info.kept_versions.push_back(++info.version.number);
  const size_t dropped = info.kept_versions.size() - std::min(keep, info.kept_versions.size());
  info.kept_versions.erase(info.kept_versions.begin(),
                           info.kept_versions.begin() + static_cast<ptrdiff_t>(dropped));
  info.tensor_count = next.layout().size();
  info.size_bytes = next.layout().plain_bytes();
  return std::make_shared<const Snapshot>(std::move(next));
}

Model::Kept Model::KeptAfter(const SnapshotPtr& next) const {
  Kept after = kept();
  after.push_back(next);
  while (after.size() > next->info.kept_versions.size()) after.pop_front();
  return after;
}

Model::Floor Model::FloorFor(const Kept& kept, size_t keep, uint64_t round_bytes) {
  // As rounds add versions, each kept version eventually becomes the oldest. At that point, memory
  // holds all of that version, the new tensors of the later kept versions, and `round_bytes` for
  // each version that rounds have added. One extra version is counted, because the newest is built
  // before the oldest is dropped. The floor is the largest of these totals.
  uint64_t held = 0;
  uint64_t floor = 0;
  uint64_t newer = 0;
  for (size_t count = 1; count <= kept.size(); ++count) {
    const Snapshot& oldest = *kept[kept.size() - count];
    held = oldest.layout().footprint() + oldest.info.size_bytes + newer;
    floor = std::max(floor, held + round_bytes * (keep + 1 - count));
    newer += oldest.layout().footprint() + oldest.own_bytes;
  }
  return {held, floor};
}

absl::Status Model::SetFloor(Floor floor) {
  return account_->SetFloor(floor.held, floor.total - floor.held,
                            absl::StrCat("model ", Quoted(name_)));
}

absl::Status Model::SetFloor(const Kept& kept, size_t keep, uint64_t round_bytes) {
  GW_RETURN_IF_ERROR(SetFloor(FloorFor(kept, keep, round_bytes)));
  keep_ = keep;
  round_bytes_ = round_bytes;
  return absl::OkStatus();
}

void Model::Install(Kept kept, const RequestId& request, uint64_t revision) {
  DropEncodings();
  {
    absl::MutexLock lock(mutex_);
    revision_ = revision != 0 ? revision : NextSerial();
    kept_.swap(kept);
    std::erase_if(retired_, [](const Retired& retired) { return retired.bundle.expired(); });
    for (const SnapshotPtr& old : kept) {
      if (!kept_.empty() && old == kept_.front()) break;
      retired_.push_back({NextSerial(), old->info.version.number, old->bundle});
    }
    if (!request.id.empty()) pushes_.Add(request, AnswerOf(kept_.back()->info));
  }
  on_change_();
  changed_.Raise();
}

}  // namespace gradwire::server
