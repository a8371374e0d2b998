#include "client/cpp/transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "common/wire/transport.h"

namespace gradwire::internal {
namespace {

// How long a client goes without shared memory after finding that it cannot have it.
constexpr std::chrono::seconds kAskAgainAfter{60};

// Returns null if the file cannot be mapped.
Mapping Map(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return nullptr;
  const auto size = static_cast<size_t>(status.st_size);
  const bool writable = (fcntl(file.get(), F_GET_SEALS) & F_SEAL_FUTURE_WRITE) == 0;
  void* start =
      mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return nullptr;
  // A forked child, such as a data loader's, would otherwise keep the server's memory alive.
  madvise(start, size, MADV_DONTFORK);
  return {new std::span(static_cast<std::byte*>(start), size), [](std::span<std::byte>* region) {
            munmap(region->data(), region->size());
            delete region;
          }};
}

}  // namespace

std::optional<absl::Cord> MemorySession::Borrow(const v1::SharedData& shared) {
  const std::shared_ptr<void> loan(
      nullptr, [self = shared_from_this(), id = shared.id()](void*) { self->Release(id); });
  absl::Cord data;
  absl::MutexLock lock(mutex_);
  for (const v1::Extent& extent : shared.extents()) {
    const Mapping region = Find(extent.region());
    if (!region || extent.size() > region->size() ||
        extent.offset() > region->size() - extent.size()) {
      return std::nullopt;
    }
    const auto* start = reinterpret_cast<const char*>(region->data()) + extent.offset();
    data.Append(absl::MakeCordFromExternal({start, extent.size()}, [loan, region] {}));
  }
  return data;
}

uint64_t MemorySession::BeginUpload(OnGrant on_grant) {
  absl::MutexLock lock(mutex_);
  if (!running_) return 0;
  // The count is the process's, because the grant for an upload may come in a later session.
  static std::atomic<uint64_t> last_id = 0;
  const uint64_t id = ++last_id;
  uploads_[id] = std::move(on_grant);
  return id;
}

void MemorySession::EndUpload(uint64_t id) {
  absl::MutexLock lock(mutex_);
  uploads_.erase(id);
}

bool MemorySession::Handle(const v1::ShareMemoryResponse& message) {
  absl::MutexLock lock(mutex_);
  MapArrivals();
  unusable_ = unusable_ || !server_key_.empty();
  running_ = !unusable_;
  for (const v1::Grant& grant : message.grants()) {
    if (const auto upload = uploads_.find(grant.upload()); upload != uploads_.end())
      upload->second(grant, Find(grant.region()));
  }
  for (const uint64_t region : message.dropped()) regions_.erase(region);
  return running_;
}

void MemorySession::End() {
  {
    absl::MutexLock lock(mutex_);
    running_ = false;
    for (const auto& [id, on_grant] : uploads_) on_grant({}, nullptr);
    regions_.clear();
    socket_ = Descriptor();
  }
  absl::MutexLock lock(write_mutex_);
  stream_ = nullptr;
}

void MemorySession::MapArrivals() {
  while (!unusable_) {
    const std::optional<Packet> packet = ReceivePacket(socket_);
    if (!packet) return;
    if (!server_key_.empty()) {
      unusable_ = packet->bytes != server_key_;
      server_key_.clear();
      continue;
    }
    uint64_t id = 0;
    std::memcpy(&id, packet->bytes.data(), std::min(sizeof(id), packet->bytes.size()));
    // Mapping fails if this process is out of descriptors or of address space.
    unusable_ = !(regions_[id] = Map(packet->file));
  }
}

Mapping MemorySession::Find(uint64_t region) {
  if (!regions_.contains(region)) MapArrivals();
  const auto found = regions_.find(region);
  return found == regions_.end() ? nullptr : found->second;
}

void MemorySession::Release(uint64_t id) {
  v1::ShareMemoryRequest request;
  request.add_released(id);
  absl::MutexLock lock(write_mutex_);
  if (stream_ == nullptr) return;
  if (unusable_) stream_->Cancel();
  stream_->Write(request);
}

SharedMemory::SharedMemory(Connection& connection)
    : connection_(connection), session_id_(absl::BytesToHexString(wire::RandomKey())) {}

void SharedMemory::Refresh(Seconds patience) {
  absl::MutexLock lock(mutex_);
  if (!busy_ && Clock::now() >= next_attempt_ && !connection_.scope().cancelled()) {
    busy_ = true;
    settled_ = false;
    thread_ = std::jthread([this] {
      const bool again = RunSession();
      absl::MutexLock ending(mutex_);
      if (!again) next_attempt_ = Clock::now() + kAskAgainAfter;
      busy_ = false;
      settled_ = true;
    });
  }
  if (patience > Seconds::zero())
    mutex_.AwaitWithTimeout(absl::Condition(&settled_), absl::Seconds(patience.count()));
}

std::shared_ptr<MemorySession> SharedMemory::session() const {
  absl::MutexLock lock(mutex_);
  return session_;
}

void SharedMemory::GiveUp() {
  absl::MutexLock lock(mutex_);
  next_attempt_ = Clock::now() + kAskAgainAfter;
  session_ = nullptr;
  if (stream_ != nullptr) stream_->Cancel();
}

bool SharedMemory::RunSession() {
  Stream stream(connection_, "Transport/ShareMemory",
                {.scopes = {&scope_}, .headers = {{wire::kSessionHeader, session_id_}}});
  v1::ShareMemoryResponse message;
  if (!stream.Read(message)) {
    // A refused token may be about to be replaced.
    const absl::Status status = stream.Finish();
    return IsWorthRetrying(connection_, status) || ReasonOf(status) == Reason::kBadToken;
  }
  const v1::Invitation& invitation = message.invitation();
  if (!connection_.address().ends_with(absl::StrCat(":", invitation.port()))) return false;
  // The socket exists only in the server's network namespace, and its name is new. So connecting
  // fails if a tunnel or a published port makes another host's server look local.
  Descriptor socket = ConnectTo(invitation.socket());
  if (!SendPacket(socket, invitation.client_key())) return false;
  const auto session =
      std::make_shared<MemorySession>(stream, std::move(socket), invitation.server_key());
  const auto publish = [this](std::shared_ptr<MemorySession> current, Stream* call) {
    absl::MutexLock lock(mutex_);
    session_ = std::move(current);
    stream_ = call;
  };
  // The server may use the session before its confirmation has been read here.
  publish(session, &stream);
  const absl::Cleanup end = [&] {
    publish(nullptr, nullptr);
    stream.Cancel();
    session->End();
  };
  stream.Write(v1::ShareMemoryRequest());
  bool started = false;
  while (stream.Read(message) && session->Handle(message)) {
    absl::MutexLock lock(mutex_);
    started = settled_ = true;
  }
  return started && !session->is_unusable();
}

}  // namespace gradwire::internal
