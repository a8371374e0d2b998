// Receives a bundle of tensors from a client's stream: first the specs (names, types and shapes),
// then the bytes. Every RPC handler that accepts tensors uses an Upload.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/tensor/bundle_reader.h"
#include "gradwire/error.h"
#include "gradwire/v1/tensor.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/call.h"
#include "server/rpc/claims.h"
#include "server/rpc/shared_upload.h"
#include "server/runtime/memory_budget.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// Reads the header message that opens an exchange (one request and its reply on a stream). Returns
// false if the client has ended the stream instead, which is an error if this is the `first` one.
// Fails unless the caller may do what the header claims.
template <typename CallType>
Task<absl::StatusOr<bool>> ReadHeader(CallType& call, bool first) {
  // No timeout applies between exchanges: the worker is computing, and holds no server memory.
  GW_CO_ASSIGN_OR_RETURN(
      const bool more, co_await call.Read(first ? IoTimeout::kIdleTimeout : IoTimeout::kUnlimited));
  if (!more && !first) co_return false;
  if (more && call.request().has_header()) {
    GW_CO_RETURN_IF_ERROR(call.Require(ClaimOf(call.request())));
    co_return true;
  }
  co_return Error(Reason::kInvalidRequest,
                  "an exchange must start with a message that has a header");
}

// Returns `sent` without its wire encodings. Model versions and queue items are stored decoded,
// whatever encoding they arrived in.
absl::StatusOr<std::shared_ptr<const Layout>> Decoded(std::shared_ptr<const Layout> sent);

// Fails if any tensor is a shard's part of a larger tensor. Tables use this check, because they are
// never sharded.
absl::Status RefuseParts(const Layout& sent);

// A restore has at most six tensors for a parameter: its values, a step count, master weights and
// three others of optimizer state.
inline constexpr size_t kStateTensorsPerTensor = 6;

// Returns the most bytes that gRPC buffers for one uploading call.
uint64_t BytesBufferedBy(const Backend& backend);

// Reads one bundle, from the chunk in the header's message to the chunk marked `last`. Call
// ReadSpecs and then ReadBytes, or call ReadWhole.
class Upload {
 public:
  // The call's current request must be the header's message. `on_message`, if set, is called after
  // each later message is read, and an error from it fails the upload.
  template <typename CallType>
  Upload(const Backend& backend, CallType& call, size_t max_tensors,
         const Call::Check& on_message = nullptr)
      : backend_(backend),
        call_(call),
        max_tensors_(max_tensors),
        chunk_(call.request().mutable_chunk()),
        read_([&call, on_message] { return ReadChunk(call, on_message); }) {}

  // Lets the bundle have sparse tensors of this form too. ReadSpecs refuses all others.
  void Allow(SparseForm form) { allowed_.push_back(form); }

  // Makes a wait for memory fail after the idle timeout. A team's uploads need that, because its
  // other shares may hold the memory that is missing.
  void LimitWaitForMemory() { limits_wait_ = true; }

  // Reads the specs of all tensors. A list that is too long for one message is charged to `account`
  // while it is being received. Returns `expected` itself if it has exactly these specs.
  Task<absl::StatusOr<std::shared_ptr<const Layout>>> ReadSpecs(
      Account& account, std::shared_ptr<const Layout> expected = nullptr);
  // Reserves memory from `account`. If that requires waiting, fails when CheckRoomToWait does.
  Task<absl::StatusOr<Reservation>> Reserve(Account& account, uint64_t bytes, Claimant claimant,
                                            std::string what);
  // Fails with BUSY if too many uploads are waiting. A waiting upload costs memory, because its
  // bytes fill gRPC's buffers.
  absl::Status CheckRoomToWait() const;

  // After ReadSpecs, returns whether the client has asked to send through shared memory.
  bool is_shared() const { return shared_ != nullptr; }
  // After ReadSpecs, returns whether the bundle is made of the shares that a team has uploaded.
  bool is_of_shares() const { return shares_.has_value(); }
  // For a shared upload, allocates a block that the client will write all of its data to. The runs
  // that ReadBytes passes on then lie in that block.
  Buffer AllocateInPlace(Reservation& reservation, uint64_t bytes) {
    return shared_->AllocateInPlace(reservation, bytes);
  }
  // Returns the largest magnitude in the current chunk, if it is shared and the client has said.
  std::optional<double> stated_peak() const;

  // Passes the tensors' bytes to `sink`. `between_chunks`, if set, is awaited after every chunk but
  // the last.
  Task<absl::Status> ReadBytes(const Layout& layout, BundleReader::Sink sink,
                               std::function<Task<absl::Status>()> between_chunks = nullptr);

  // Decodes the tensors' bytes into `bundle`, which has a buffer for each tensor of `sent`.
  Task<absl::Status> DecodeInto(const Layout& sent, const Bundle& bundle) {
    return ReadBytes(sent, [&sent, &bundle](const Run& run) {
      return DecodeRun(sent, run, bundle.tensors[run.tensor].get());
    });
  }

  // A fully received, decoded bundle, and the reservation that its memory came from.
  struct Whole {
    Bundle bundle;
    Reservation reservation;
  };
  // Reads the specs, waits for memory, and decodes the bytes into buffers from `pool`. `what`
  // describes the upload in the error if the memory is refused. `more_bytes`, if set, says how much
  // to reserve beyond the bundle itself.
  Task<absl::StatusOr<Whole>> ReadWhole(Account& account, Claimant claimant, std::string what,
                                        BufferPool pool,
                                        uint64_t (*more_bytes)(const Layout&) = nullptr);

 private:
  template <typename CallType>
  static Task<absl::StatusOr<v1::TensorChunk*>> ReadChunk(CallType& call, Call::Check on_message) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read());
    if (!more) {
      co_return Error(
          Reason::kIncompleteUpload,
          "the stream ended before a chunk with `last` set, so its bundle is incomplete: "
          "send it again with one");
    }
    if (call.request().has_header()) {
      co_return Error(Reason::kInvalidRequest,
                      "a second header came before a chunk with `last` set: send it only once");
    }
    if (on_message) GW_CO_RETURN_IF_ERROR(on_message());
    co_return call.request().mutable_chunk();
  }

  absl::StatusOr<std::shared_ptr<const Layout>> TakeShares(std::string_view key);
  Task<absl::Status> ReadShares(const JoinedShares& shares, BundleReader::Sink sink);
  absl::Status CheckForms(const Layout& layout) const;
  // If the chunk that ends the specs asks for shared memory, finds the client's session.
  absl::Status FindSession();
  // Returns the current chunk's data, by whichever way it travels.
  Task<absl::StatusOr<absl::Cord>> TakeData(uint64_t bytes_before);
  Task<absl::StatusOr<absl::Cord>> TakeFromStripe(uint32_t stripe);

  const Backend& backend_;
  Call& call_;
  const size_t max_tensors_;
  std::vector<SparseForm> allowed_;
  bool limits_wait_ = false;
  v1::TensorChunk* chunk_;
  MemoryBudget::Pin buffers_;
  std::unique_ptr<SharedUpload> shared_;
  std::shared_ptr<StripeSet> stripes_;
  std::optional<JoinedShares> shares_;
  const std::function<Task<absl::StatusOr<v1::TensorChunk*>>()> read_;
};

}  // namespace gradwire::server
