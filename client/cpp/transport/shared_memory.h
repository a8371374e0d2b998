// The client's side of Transport.ShareMemory: it finds out whether the server is on this host, and
// maps the regions of memory that the server hands out.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/cord.h"
#include "client/cpp/transport/stream.h"
#include "common/base/unix_socket.h"
#include "gradwire/v1/tensor.pb.h"
#include "gradwire/v1/transport.pb.h"

namespace gradwire::internal {

// A region of the server's memory in this process. It stays mapped while anyone holds it.
using Mapping = std::shared_ptr<const std::span<std::byte>>;

// One session with a server on this host. Thread-safe.
class MemorySession : public std::enable_shared_from_this<MemorySession> {
 public:
  // Gets each grant of an upload, with its region. The region is null if the server has declined,
  // or the session has ended.
  using OnGrant = std::function<void(const v1::Grant&, Mapping)>;

  MemorySession(Stream& stream, Descriptor socket, std::string server_key)
      : stream_(&stream), socket_(std::move(socket)), server_key_(std::move(server_key)) {}

  // Returns the bytes that `shared` names, without copying them, or nullopt if they are not mapped.
  // The server gets them back when the result and its copies are gone.
  std::optional<absl::Cord> Borrow(const v1::SharedData& shared);
  // Returns the id for a new upload, or 0 if the session is not running. `on_grant` is called on
  // another thread, until EndUpload.
  uint64_t BeginUpload(OnGrant on_grant);
  void EndUpload(uint64_t id);

  // Acts on a message from the server. Returns false if the session cannot go on.
  bool Handle(const v1::ShareMemoryResponse& message);
  // Unmaps every region that is not in use, and stops using the stream.
  void End();
  // Returns whether the session failed for a reason that a new one would meet again.
  bool is_unusable() const { return unusable_; }

 private:
  // Maps the regions whose descriptors are waiting on the socket.
  void MapArrivals() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Mapping Find(uint64_t region) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(uint64_t id);

  // A write can wait for the server, so it does not hold `mutex_`.
  absl::Mutex write_mutex_;
  Stream* stream_ ABSL_GUARDED_BY(write_mutex_);
  absl::Mutex mutex_;
  Descriptor socket_ ABSL_GUARDED_BY(mutex_);
  // Cleared once the peer on the socket has sent it, which proves that the peer is the server.
  std::string server_key_ ABSL_GUARDED_BY(mutex_);
  bool running_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> unusable_ = false;
  absl::flat_hash_map<uint64_t, Mapping> regions_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint64_t, OnGrant> uploads_ ABSL_GUARDED_BY(mutex_);
};

// Keeps a session open for one Connection, on a thread of its own, and opens another when the
// server has restarted. Thread-safe.
class SharedMemory {
 public:
  explicit SharedMemory(Connection& connection);
  ~SharedMemory() { scope_.Cancel(); }

  const std::string& session_id() const { return session_id_; }
  // Starts to open a session, unless there is one or the last attempt was recent. Then waits up to
  // `patience` for the attempt to succeed or fail.
  void Refresh(Seconds patience = {});
  // Returns the current session, or null.
  std::shared_ptr<MemorySession> session() const;
  // Ends the session, and tries no other for a while.
  void GiveUp();

 private:
  using Clock = std::chrono::steady_clock;

  // Runs one session to its end. Returns whether another is worth trying soon.
  bool RunSession();

  Connection& connection_;
  const std::string session_id_;
  CancelScope scope_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<MemorySession> session_ ABSL_GUARDED_BY(mutex_);
  Stream* stream_ ABSL_GUARDED_BY(mutex_) = nullptr;
  // True unless a session is being opened.
  bool settled_ ABSL_GUARDED_BY(mutex_) = true;
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  Clock::time_point next_attempt_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace gradwire::internal
