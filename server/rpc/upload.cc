#include "server/rpc/upload.h"

#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/chunks.h"
#include "common/wire/transport.h"

namespace gradwire::server {

namespace {

// What an upload buffers in addition to its flow-control window: the message that is being read,
// and the next one, which gRPC is assembling.
constexpr uint64_t kBytesBesideWindow = 3 * kMiB;

absl::Status Busy() {
  return Error(Reason::kBusy,
               "the server has no room for the buffers of one more upload: try again, or raise its "
               "--memory-limit");
}

absl::Status TooManyTensors(size_t most) {
  return Error(Reason::kLimitExceeded, "more than ", most,
               " tensors were sent: raise the server's --max-tensors");
}

}  // namespace

uint64_t BytesBufferedBy(const Backend& backend) {
  return std::max(backend.stream_window, kSmallestWindow) + kBytesBesideWindow;
}

absl::StatusOr<std::shared_ptr<const Layout>> Decoded(std::shared_ptr<const Layout> sent) {
  if (std::ranges::count(*sent, Encoding::kNone, &Layout::Entry::encoding) == std::ssize(*sent)) {
    return sent;
  }
  auto decoded = std::make_shared<Layout>();
  for (const Layout::Entry& entry : *sent) GW_RETURN_IF_ERROR(decoded->Add(entry.spec));
  return decoded;
}

absl::Status RefuseParts(const Layout& sent) {
  for (const Layout::Entry& entry : sent) {
    if (!entry.spec.part) continue;
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(entry.spec.name),
                 " has a `part`, and a table holds whole tensors: leave it out");
  }
  return absl::OkStatus();
}

Task<absl::StatusOr<std::shared_ptr<const Layout>>> Upload::ReadSpecs(
    Account& account, std::shared_ptr<const Layout> expected) {
  if (const std::string_view key = call_.header(wire::kSharesHeader); !key.empty())
    co_return TakeShares(key);
  auto layout = std::make_shared<Layout>();
  Reservation charge;
  // While the specs repeat those of `expected`, they are only counted, and `layout` stays empty.
  size_t repeated = 0;
  while (true) {
    if (expected && !wire::RepeatsSpecs(*chunk_, *expected, repeated)) {
      for (size_t i = 0; i < repeated; ++i)
        GW_CO_RETURN_IF_ERROR(layout->Add((*expected)[i].spec, (*expected)[i].encoding));
      expected.reset();
    }
    repeated += chunk_->tensors_size();
    if (layout->size() + chunk_->tensors_size() > max_tensors_)
      co_return TooManyTensors(max_tensors_);
    if (!expected) GW_CO_RETURN_IF_ERROR(wire::AddSpecs(*chunk_, *layout));
    const std::shared_ptr<const Layout> read = expected ? expected : layout;
    const bool has_all_specs = wire::EndsSpecs(*chunk_);
    if (!buffers_) {
      const uint64_t most = BytesBufferedBy(backend_);
      buffers_ = backend_.memory.TryChargeBuffers(has_all_specs ? std::min(most, read->wire_bytes())
                                                                : most);
      if (!buffers_) co_return Busy();
    }
    GW_CO_RETURN_IF_ERROR(FindSession());
    if (has_all_specs) {
      GW_CO_RETURN_IF_ERROR(CheckForms(*read));
      co_return read;
    }
    if (layout->footprint() > kListBytesPerMessage) {
      // Release the old charge first, so that two uploads cannot deadlock on each other's memory.
      charge = {};
      GW_CO_ASSIGN_OR_RETURN(charge, co_await Reserve(account, layout->footprint(),
                                                      Claimant::kUpload, "the list of tensors"));
    }
    GW_CO_ASSIGN_OR_RETURN(chunk_, co_await read_());
  }
}

Task<absl::StatusOr<Reservation>> Upload::Reserve(Account& account, uint64_t bytes,
                                                  Claimant claimant, std::string what) {
  auto granted = account.Reserve(bytes, claimant, what);
  if (!granted.ready()) GW_CO_RETURN_IF_ERROR(CheckRoomToWait());
  const Time deadline = After(Clock::now(), backend_.calls.idle_timeout());
  while (limits_wait_ && granted.NotifyWhenReady(call_.waker())) {
    if (Clock::now() >= deadline) {
      co_return Error(Reason::kMemoryFull, "there is no room for ", what,
                      " beside the team's shares: raise the server's --memory-limit");
    }
    GW_CO_RETURN_IF_ERROR(co_await call_.Sleep(deadline));
  }
  co_return co_await call_.Wait(granted);
}

absl::Status Upload::CheckRoomToWait() const {
  return backend_.memory.HasRoomToWait() ? absl::OkStatus() : Busy();
}

Task<absl::StatusOr<Upload::Whole>> Upload::ReadWhole(Account& account, Claimant claimant,
                                                      std::string what, BufferPool pool,
                                                      uint64_t (*more_bytes)(const Layout&)) {
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Layout> sent, co_await ReadSpecs(account));
  Whole whole{{.tensors = std::vector<Buffer>(sent->size())}};
  const uint64_t bytes =
      sent->plain_bytes() + sent->footprint() + (more_bytes != nullptr ? more_bytes(*sent) : 0);
  GW_CO_ASSIGN_OR_RETURN(whole.reservation,
                         co_await Reserve(account, bytes, claimant, std::move(what)));
  GW_CO_ASSIGN_OR_RETURN(whole.bundle.layout, Decoded(sent));
  GW_CO_RETURN_IF_ERROR(co_await ReadBytes(*sent, [&](const Run& run) {
    Buffer& tensor = whole.bundle.tensors[run.tensor];
    if (!tensor) tensor = whole.reservation.Allocate((*sent)[run.tensor].plain_bytes(), pool);
    return DecodeRun(*sent, run, tensor.get());
  }));
  co_return whole;
}

std::optional<double> Upload::stated_peak() const {
  return chunk_->shared().has_peak() ? std::optional(chunk_->shared().peak()) : std::nullopt;
}

absl::StatusOr<std::shared_ptr<const Layout>> Upload::TakeShares(std::string_view key) {
  if (!chunk_->last() || chunk_->tensors_size() > 0 || !chunk_->data().empty()) {
    return Error(Reason::kInvalidRequest, "a call with the header ", wire::kSharesHeader,
                 " gets its tensors from the team's shares: send an empty bundle");
  }
  GW_ASSIGN_OR_RETURN(JoinedShares joined, backend_.shares.Take(key));
  if (joined.layout->size() > max_tensors_) return TooManyTensors(max_tensors_);
  LimitWaitForMemory();
  return shares_.emplace(std::move(joined)).layout;
}

Task<absl::Status> Upload::ReadShares(const JoinedShares& shares, BundleReader::Sink sink) {
  uint64_t bytes = 0;
  for (const Run& run : shares.runs) {
    GW_CO_RETURN_IF_ERROR(sink(run));
    bytes += (*shares.layout)[run.tensor].format().Bytes(run.elements);
    if (bytes < wire::kSharedChunkBytes) continue;
    // Let gRPC's thread serve other calls.
    bytes = 0;
    call_.waker()();
    GW_CO_RETURN_IF_ERROR(co_await call_.Sleep());
  }
  shares_.reset();
  co_return absl::OkStatus();
}

absl::Status Upload::CheckForms(const Layout& layout) const {
  if (!layout.has_sparse()) return absl::OkStatus();
  for (const Layout::Entry& entry : layout) {
    if (!entry.spec.sparse || std::ranges::count(allowed_, entry.spec.sparse->form) > 0) continue;
    return Error(Reason::kInvalidTensor, "tensor ", Quoted(entry.spec.name),
                 " is sparse in a form that this call does not take: send it dense");
  }
  return absl::OkStatus();
}

absl::Status Upload::FindSession() {
  if (!chunk_->has_shared()) return absl::OkStatus();
  if (chunk_->shared().extents_size() > 0) {
    return Error(Reason::kInvalidRequest,
                 "the upload has no shared memory yet: ask for a Grant with no extents first");
  }
  auto session = backend_.sessions.Find(call_.header(wire::kSessionHeader));
  if (!session) {
    return Error(Reason::kNoSession,
                 "this server has no memory session for the call: send its bytes in `data`");
  }
  shared_ = std::make_unique<SharedUpload>(std::move(session), chunk_->shared().id());
  return absl::OkStatus();
}

Task<absl::StatusOr<absl::Cord>> Upload::TakeData(uint64_t bytes_before) {
  absl::Cord data = chunk_->data();
  chunk_->clear_data();
  const bool is_shared = chunk_->has_shared();
  const bool is_striped = chunk_->stripe() != 0;
  if ((is_shared && (!shared_ || is_striped)) || ((is_shared || is_striped) && !data.empty())) {
    co_return Error(Reason::kInvalidRequest,
                    "a chunk may have only one of `data`, `shared` and `stripe`, and `shared` only "
                    "after a Grant");
  }
  if (!stripes_ && !chunk_->stripe_key().empty())
    stripes_ = backend_.stripes.Add(chunk_->stripe_key(), StripeSet::Direction::kUpload);
  if (is_shared) {
    GW_CO_ASSIGN_OR_RETURN(data, shared_->Read(chunk_->shared(), bytes_before));
    call_.metrics().shared_bytes.Increment(static_cast<double>(data.size()));
    co_return data;
  }
  if (is_striped) {
    GW_CO_ASSIGN_OR_RETURN(data, co_await TakeFromStripe(chunk_->stripe()));
    call_.metrics().striped_bytes.Increment(static_cast<double>(data.size()));
  }
  if (data.size() <= kChunkBytes) co_return data;
  co_return Error(Reason::kInvalidRequest, "a chunk has ", data.size(),
                  " bytes of data: send at most ", kChunkBytes, " in each");
}

Task<absl::StatusOr<absl::Cord>> Upload::TakeFromStripe(uint32_t stripe) {
  if (!stripes_ || stripe > wire::kMaxStripes ||
      stripes_->slot(stripe).state == StripeSet::State::kAbsent) {
    co_return Error(Reason::kInvalidRequest, "a chunk names stripe ", stripe,
                    ", which the server has not accepted: wait for the stripe's first response");
  }
  const Signal::Subscription changes = stripes_->changed().Subscribe(call_.waker());
  StripeSet::Slot slot;
  GW_CO_RETURN_IF_ERROR(co_await call_.AwaitSending([&] {
    slot = stripes_->slot(stripe);
    return slot.data || slot.state == StripeSet::State::kClosed;
  }));
  if (!slot.data) co_return absl::UnavailableError("a stripe of the upload was lost: try again");
  stripes_->Empty(stripe);
  co_return *std::move(slot.data);
}

Task<absl::Status> Upload::ReadBytes(const Layout& layout, BundleReader::Sink sink,
                                     std::function<Task<absl::Status>()> between_chunks) {
  if (shares_) co_return co_await ReadShares(*shares_, std::move(sink));
  BundleReader reader(layout, std::move(sink));
  if (shared_) {
    shared_->Grant();
    chunk_->clear_shared();
  }
  for (uint64_t received = 0;;) {
    GW_CO_ASSIGN_OR_RETURN(absl::Cord data, co_await TakeData(received));
    received += data.size();
    call_.metrics().received_bytes.Increment(static_cast<double>(data.size()));
    GW_CO_RETURN_IF_ERROR(reader.Consume(data));
    data.Clear();
    if (chunk_->has_shared()) shared_->NoteConsumed(chunk_->last());
    if (chunk_->last()) {
      buffers_.reset();
      shared_.reset();
      stripes_.reset();
      co_return reader.Finish();
    }
    if (between_chunks) GW_CO_RETURN_IF_ERROR(co_await between_chunks());
    GW_CO_ASSIGN_OR_RETURN(chunk_, co_await read_());
    if (chunk_->tensors_size() > 0) {
      co_return Error(Reason::kInvalidRequest, "the spec of ", Quoted(chunk_->tensors(0).name()),
                      " came after the first byte: send every spec before or with it");
    }
  }
}

}  // namespace gradwire::server
