#include "client/cpp/transport/bundle_sender.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/base/limits.h"
#include "common/codec/codec.h"
#include "common/wire/chunks.h"
#include "common/wire/transport.h"

namespace gradwire::internal {
namespace {

// Values are copied and scanned this many at a time, so that the scan finds them in the L1 cache.
constexpr uint64_t kStagedAtOnce = 4 * kBlockElements;
// A copy for gRPC is no larger than this, so that the kernel finds it in the cache.
constexpr size_t kCopiedAtOnce = 512 * kKiB;

void CopyTo(const absl::Cord& data, std::byte* to) {
  for (const std::string_view piece : data.Chunks()) {
    std::memcpy(to, piece.data(), piece.size());
    to += piece.size();
  }
}

}  // namespace

BundleSender::BundleSender(Call& call, Message& request, const Layout& layout, bool overlap)
    : call_(call), request_(request), layout_(layout), overlap_(overlap) {}

BundleSender::~BundleSender() {
  if (upload_id_ != 0) session_->EndUpload(upload_id_);
  request_.Clear();
}

bool BundleSender::Write(absl::Cord data, bool borrowed) {
  borrowed_ = borrowed;
  if (!std::exchange(begun_, true) && !Begin()) return false;
  const size_t most = borrowed && !grant_.region && !overlap_ ? kCopiedAtOnce : kChunkBytes;
  for (; data.size() > most; data.RemovePrefix(most)) {
    if (!WriteChunk(data.Subcord(0, most))) return false;
  }
  return WriteChunk(data);
}

bool BundleSender::Begin() {
  for (size_t packed = 0;;) {
    wire::SpecPacker packer(MutableChunk(request_));
    while (packed < layout_.size() && packer.Add(layout_[packed].spec, layout_[packed].encoding))
      ++packed;
    if (packed == layout_.size()) break;
    if (!Flush()) return false;
  }
  Connection& connection = call_.connection_;
  if (SharedMemory* memory = connection.shared_memory();
      memory != nullptr && layout_.wire_bytes() >= wire::kSmallestShared) {
    memory->Refresh();
    session_ = memory->session();
  }
  if (session_) {
    upload_id_ = session_->BeginUpload([this](const v1::Grant& message, const Mapping& region) {
      call_.stream_.Update([&] { latest_grant_ = {message, region}; });
    });
  }
  if (upload_id_ != 0) {
    MutableChunk(request_).mutable_shared()->set_id(upload_id_);
    return Flush() && AwaitGrant(0);
  }
  // With overlap, the server paces the uploads by pausing them, which the stripes' buffers delay.
  if (connection.stripes() > 0 && layout_.wire_bytes() >= wire::kSmallestStriped && !overlap_)
    stripe_key_ = wire::RandomKey();
  return true;
}

bool BundleSender::WriteChunk(const absl::Cord& data) {
  sent_ += data.size();
  done_ = sent_ >= layout_.wire_bytes();
  if (!grant_.region) return WriteToStream(data);
  return grant_.message.in_place() ? WriteInPlace(data) : WriteToRing(data);
}

bool BundleSender::WriteInPlace(const absl::Cord& data) {
  if (grant_.region->size() < layout_.wire_bytes() || !stager_.Consume(data).ok()) {
    call_.LoseBytes();
    return false;
  }
  const uint64_t size = staged_bytes_ - announced_bytes_;
  if (!done_ && size < (overlap_ ? 1 : wire::kSharedChunkBytes)) return true;
  MutableChunk(request_).mutable_shared()->set_peak(std::exchange(peak_, 0));
  return Announce(std::exchange(announced_bytes_, staged_bytes_), size);
}

absl::Status BundleSender::Stage(const Run& run) {
  const Layout::Entry& entry = layout_[run.tensor];
  const Format format = entry.format();
  for (uint64_t first = 0; first < run.elements; first += kStagedAtOnce) {
    const uint64_t count = std::min(kStagedAtOnce, run.elements - first);
    const std::byte* values = run.wire + format.Bytes(first);
    Copy(values, format.Bytes(count), grant_.region->data() + staged_bytes_,
         StoreFor(layout_.wire_bytes()));
    if (!entry.spec.is_buffer) peak_ = std::max(peak_, PeakMagnitude(format, values, count));
    staged_bytes_ += format.Bytes(count);
  }
  return absl::OkStatus();
}

bool BundleSender::WriteToRing(const absl::Cord& data) {
  const uint64_t slots = grant_.region->size() / kChunkBytes;
  if (announced_chunks_ >= slots && !AwaitGrant(announced_chunks_ - slots + 1)) return false;
  if (!grant_.region || slots == 0) return WriteToStream(data);
  const uint64_t offset = announced_chunks_ % slots * kChunkBytes;
  CopyTo(data, grant_.region->data() + offset);
  return Announce(offset, data.size());
}

bool BundleSender::WriteToStream(absl::Cord data) {
  if (borrowed_) {
    // Sizes are rounded so that nearly every chunk reuses the same few pooled buffers.
    const Buffer copy = call_.connection_.pool().Allocate(std::bit_ceil(data.size()));
    CopyTo(data, copy.get());
    data =
        absl::MakeCordFromExternal({reinterpret_cast<char*>(copy.get()), data.size()}, [copy] {});
  }
  v1::TensorChunk& chunk = MutableChunk(request_);
  uint32_t stripe = 0;
  if (stripes_) {
    // The last chunk commits the bundle, so it is sent only when the stripes have delivered theirs.
    if (!done_) stripe = stripes_->Next();
    if (done_ ? !stripes_->Finish() : stripe != 0 && !stripes_->Write(stripe, data)) {
      call_.LoseBytes();
      return false;
    }
  }
  chunk.set_stripe(stripe);
  if (stripe == 0) chunk.set_data(data);
  chunk.set_stripe_key(stripe_key_);
  if (!Flush()) return false;
  if (!stripe_key_.empty())
    stripes_.emplace(call_.connection_, call_.options_, std::exchange(stripe_key_, {}));
  return true;
}

bool BundleSender::AwaitGrant(uint64_t consumed) {
  Stream& stream = call_.stream_;
  const bool open = stream.Await([&] {
    return latest_grant_ &&
           (!latest_grant_->region || latest_grant_->message.consumed() >= consumed);
  });
  stream.Update([&] { grant_ = latest_grant_.value_or(Grant()); });
  return open;
}

bool BundleSender::Announce(uint64_t offset, uint64_t size) {
  v1::Extent& extent = *MutableChunk(request_).mutable_shared()->add_extents();
  extent.set_region(grant_.message.region());
  extent.set_offset(offset);
  extent.set_size(size);
  ++announced_chunks_;
  return Flush();
}

bool BundleSender::Flush() {
  MutableChunk(request_).set_last(done_);
  const bool open = call_.Write(request_);
  request_.Clear();
  return open;
}

}  // namespace gradwire::internal
