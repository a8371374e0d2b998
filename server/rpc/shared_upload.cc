#include "server/rpc/shared_upload.h"

#include "common/base/limits.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

// The client fills one chunk while the server copies another. A larger ring would leave the cache.
constexpr uint64_t kRingBytes = 3 * kChunkBytes;

}  // namespace

SharedUpload::~SharedUpload() {
  if (region_ && !complete_) region_->Retire();
}

Buffer SharedUpload::AllocateInPlace(Reservation& reservation, uint64_t bytes) {
  grant_.in_place = true;
  return block_ = reservation.Allocate(bytes, session_->uploads());
}

void SharedUpload::Grant() {
  if (!block_) block_ = session_->uploads().Allocate(kRingBytes);
  region_ = session_->Share(block_.get());
  grant_.region = region_ ? region_->id() : 0;
  session_->Notify(grant_);
}

absl::StatusOr<absl::Cord> SharedUpload::Read(const v1::SharedData& shared, uint64_t bytes_before) {
  if (region_ && shared.extents_size() == 1) {
    const v1::Extent& extent = shared.extents(0);
    const uint64_t size = region_->mapping().size();
    if (extent.region() == region_->id() && extent.size() <= size &&
        extent.offset() <= size - extent.size() &&
        (!grant_.in_place || extent.offset() == bytes_before)) {
      const char* start = reinterpret_cast<const char*>(block_.get()) + extent.offset();
      return absl::MakeCordFromExternal({start, extent.size()}, [] {});
    }
  }
  return Error(
      Reason::kInvalidRequest,
      "a chunk names shared memory that was not granted for it: give it one extent, at the "
      "place that the upload's Grant says");
}

void SharedUpload::NoteConsumed(bool last) {
  complete_ = last;
  ++grant_.consumed;
  if (last) {
    // Free the memory now, so that the client's next upload finds it.
    region_.reset();
    block_.reset();
  } else if (!grant_.in_place) {
    session_->Notify(grant_);
  }
}

}  // namespace gradwire::server
