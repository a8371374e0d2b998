#include "server/rpc/sender.h"

#include "common/base/names.h"
#include "common/wire/chunks.h"
#include "common/wire/transport.h"
#include "gradwire/error.h"

namespace gradwire::server {

namespace {

// A Sender polls for buffer space, because no signal is raised when other transfers release theirs.
constexpr std::chrono::milliseconds kLookForRoomAfter{50};
// What a held reply takes, apart from its list of tensors.
constexpr uint64_t kBytesPerHeldReply = kKiB;

uint64_t SelectedBytes(const BundleView& view) {
  uint64_t bytes = 0;
  for (const uint32_t tensor : *view.selection)
    bytes += view.bundle->layout()[tensor].plain_bytes();
  return bytes;
}

BundleView For(v1::Encoding asked, bool is_held, BundleView view) {
  view.cache_encoding &= !is_held;
  view.encodes_16_bits = asked == v1::ENCODING_INT8_ALL;
  return view;
}

}  // namespace

Sender::Sender(Backend& backend, Call& call, BundleView view, v1::Encoding encoding,
               Call::Check check)
    : backend_(backend),
      call_(call),
      check_(check ? std::move(check) : [this] { return download_.status(); }),
      encoding_(encoding),
      hold_key_(call.header(wire::kHoldHeader)),
      bytes_(SelectedBytes(view)),
      overlaps_(view.chunk_bytes < kChunkBytes),
      session_(bytes_ >= wire::kSmallestShared
                   ? backend.sessions.Find(call.header(wire::kSessionHeader))
                   : nullptr),
      download_(For(encoding, !hold_key_.empty(), std::move(view)), wire::FromProto(encoding),
                backend.memory, call.waker()) {}

Task<absl::StatusOr<bool>> Sender::Hold(v1::TensorChunk& chunk) {
  GW_CO_RETURN_IF_ERROR(CheckLabel("the header gradwire-hold", hold_key_));
  const BundleView& view = download_.view();
  if (view.bundle->layout().has_sparse()) {
    co_return Error(Reason::kInvalidTensor,
                    "the reply has sparse tensors, which a team cannot divide: send them dense");
  }
  while (true) {
    GW_CO_ASSIGN_OR_RETURN(const bool complete, view.bundle->Reached(view.bundle->end()));
    if (complete) break;
    GW_CO_RETURN_IF_ERROR(co_await call_.Sleep());
  }
  for (wire::SpecPacker packer(chunk); specs_sent_ < download_.tensor_count(); ++specs_sent_) {
    TensorSpec spec = download_.Spec(specs_sent_);
    spec.part = spec.part.value_or(TensorPart{spec.shape});
    spec.shape = {0};
    if (!packer.Add(spec, Encoding::kNone)) co_return false;
  }
  HeldReply reply{.source = view.source ? view.source : view.bundle,
                  .encoding = encoding_,
                  .charge = std::move(buffers_)};
  const Bundle& bundle = view.bundle->contents();
  for (size_t i = 0; i < download_.tensor_count(); ++i) {
    const uint32_t owner = (*bundle.layout)[(*view.selection)[i]].owner;
    reply.tensors.push_back(
        {download_.Spec(i), bundle.tensors[owner], download_.EncodingOf(i) == Encoding::kNone});
  }
  backend_.shares.Hold(hold_key_, std::move(reply));
  chunk.set_last(true);
  co_return true;
}

Task<absl::StatusOr<bool>> Sender::Fill(v1::TensorChunk& chunk) {
  const bool holds = !hold_key_.empty();
  while (!buffers_) {
    GW_CO_RETURN_IF_ERROR(download_.status());
    buffers_ = backend_.memory.TryChargeBuffers(
        holds ? download_.view().bundle->layout().footprint() + kBytesPerHeldReply
              : std::min<uint64_t>(bytes_, kChunkBytes));
    if (!buffers_) GW_CO_RETURN_IF_ERROR(co_await call_.Sleep(Clock::now() + kLookForRoomAfter));
  }
  if (holds) co_return co_await Hold(chunk);
  for (wire::SpecPacker packer(chunk); specs_sent_ < download_.tensor_count(); ++specs_sent_) {
    if (!packer.Add(download_.Spec(specs_sent_), download_.EncodingOf(specs_sent_)))
      co_return false;
  }
  if (session_) GW_CO_RETURN_IF_ERROR(co_await Lend(chunk));
  if (chunk.has_shared()) co_return chunk.last();

  GW_CO_RETURN_IF_ERROR(co_await Prepare(/*wait=*/true));
  Download::Chunk next = std::exchange(next_, {}).value_or(Download::Chunk());
  const auto size = static_cast<double>(next.data.size());
  call_.metrics().sent_bytes.Increment(size);
  chunk.set_last(next.last);
  if (stripes_) {
    GW_CO_ASSIGN_OR_RETURN(const uint32_t stripe, co_await ChooseStripe(next.last));
    chunk.set_stripe(stripe);
  } else if (bytes_ >= wire::kSmallestStriped && !overlaps_ && !session_ && !next.last &&
             !call_.header(wire::kStripesHeader).empty()) {
    chunk.set_stripe_key(wire::RandomKey());
    stripes_ = backend_.stripes.Add(chunk.stripe_key(), StripeSet::Direction::kDownload);
  }
  if (chunk.stripe() == 0) {
    chunk.set_data(next.data);
  } else {
    call_.metrics().striped_bytes.Increment(size);
    stripes_->Fill(chunk.stripe(), std::move(next.data));
  }
  co_return next.last;
}

Task<absl::Status> Sender::Prepare(bool wait) {
  while (!next_) {
    GW_CO_ASSIGN_OR_RETURN(next_, download_.Next());
    if (!wait) break;
    if (!next_) GW_CO_RETURN_IF_ERROR(co_await call_.Sleep());
  }
  co_return absl::OkStatus();
}

Task<absl::Status> Sender::Lend(v1::TensorChunk& chunk) {
  if (const auto has_room = [this] { return call_.loans().HasRoom(session_); }; !has_room()) {
    const Signal::Subscription releases = session_->loan_ended().Subscribe(call_.waker());
    GW_CO_RETURN_IF_ERROR(co_await call_.AwaitReceiving(has_room, check_));
  }
  Loan loan;
  uint64_t bytes = 0;
  while (bytes < wire::kSharedChunkBytes - kChunkBytes / 2 && !chunk.last()) {
    GW_CO_RETURN_IF_ERROR(co_await Prepare(/*wait=*/bytes == 0 || !overlaps_));
    if (!next_ || !session_->Extend(loan, next_->data)) break;
    bytes += next_->data.size();
    chunk.set_last(next_->last);
    next_.reset();
  }
  if (bytes == 0) co_return absl::OkStatus();
  for (const Loan::Extent& lent : loan.extents) {
    v1::Extent& extent = *chunk.mutable_shared()->add_extents();
    extent.set_region(lent.region->id());
    extent.set_offset(lent.offset);
    extent.set_size(lent.size);
  }
  chunk.mutable_shared()->set_id(call_.loans().Lend(std::move(loan)));
  call_.metrics().sent_bytes.Increment(static_cast<double>(bytes));
  call_.metrics().shared_bytes.Increment(static_cast<double>(bytes));
  co_return absl::OkStatus();
}

Task<absl::StatusOr<uint32_t>> Sender::ChooseStripe(bool last) {
  uint32_t chosen = 0;
  bool lost = false;
  // The last chunk tells the client that it has everything, so it waits for every stripe.
  const auto can_go_on = [&] {
    const StripeSet::Slots slots = stripes_->slots();
    bool any_busy = false;
    for (uint32_t stripe = 1; stripe < slots.size(); ++stripe) {
      const StripeSet::Slot& slot = slots.at(stripe);
      any_busy |= slot.data.has_value();
      lost |= slot.data && slot.state == StripeSet::State::kClosed;
      if (!last && !slot.data && slot.state == StripeSet::State::kOpen) chosen = stripe;
    }
    return chosen != 0 || !any_busy || lost;
  };
  const Signal::Subscription changes = stripes_->changed().Subscribe(call_.waker());
  GW_CO_RETURN_IF_ERROR(co_await call_.AwaitReceiving(can_go_on, check_));
  if (lost) co_return absl::UnavailableError("a stripe of the download was lost: try again");
  co_return chosen;
}

}  // namespace gradwire::server
