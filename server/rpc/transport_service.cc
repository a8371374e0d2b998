// The Transport gRPC service, which opens memory sessions and carries stripes. The handlers for the
// shares of teams are in share_calls.cc.

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "common/wire/transport.h"
#include "gradwire/v1/transport.grpc.pb.h"
#include "server/rpc/reactors.h"
#include "server/rpc/services.h"
#include "server/rpc/share_calls.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

using SessionCall = BidiCall<v1::ShareMemoryRequest, v1::ShareMemoryResponse>;
using StripeCall = BidiCall<v1::StripeRequest, v1::StripeResponse>;

constexpr size_t kSessionIdBytes = 32;
// A stripe has its own connection, so it can arrive before the chunk that announces its key.
constexpr Seconds kWaitForKey{1};

// Invites the client to a socket, and returns the connection if the client shows up there. Only a
// process in this network namespace can, and only the client knows the key.
Task<absl::StatusOr<Descriptor>> Invite(SessionCall& call, uint32_t port) {
  v1::Invitation invitation;
  invitation.set_port(port);
  invitation.set_socket(absl::BytesToHexString(wire::RandomKey()));
  invitation.set_client_key(wire::RandomKey());
  invitation.set_server_key(wire::RandomKey());
  const Descriptor listener = ListenAt(invitation.socket());
  *call.response().mutable_invitation() = invitation;
  GW_CO_RETURN_IF_ERROR(co_await call.Write());
  GW_CO_RETURN_IF_ERROR((co_await call.Read()).status());
  Descriptor socket = Accept(listener);
  const std::optional<Packet> packet = ReceivePacket(socket);
  const bool proved = packet && packet->bytes == invitation.client_key();
  co_return proved&& SendPacket(socket, invitation.server_key()) ? std::move(socket) : Descriptor();
}

Task<absl::Status> ReadReleases(SessionCall& call, std::shared_ptr<MemorySession> session) {
  while (true) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read(IoTimeout::kUnlimited));
    if (!more) co_return absl::CancelledError("the caller has ended its session");
    for (const uint64_t loan : call.request().released()) session->Release(loan);
  }
}

// Moves the session's notices into `message`. Returns false if there are none.
bool TakeNotices(MemorySession& session, v1::ShareMemoryResponse& message) {
  const MemorySession::Notices notices = session.TakeNotices();
  for (const auto& [upload, grant] : notices.grants) {
    v1::Grant& sent = *message.add_grants();
    sent.set_upload(upload);
    sent.set_region(grant.region);
    sent.set_in_place(grant.in_place);
    sent.set_consumed(grant.consumed);
  }
  message.mutable_dropped()->Add(notices.dropped.begin(), notices.dropped.end());
  return !notices.grants.empty() || !notices.dropped.empty();
}

Task<absl::Status> ServeShareMemory(Backend& backend, SessionCall& call) {
  const std::string id(call.header(wire::kSessionHeader));
  if (id.size() != kSessionIdBytes) {
    co_return Error(Reason::kInvalidRequest, "ShareMemory needs the header ", wire::kSessionHeader,
                    ": set it to ", kSessionIdBytes, " random hexadecimal digits");
  }
  if (!backend.calls.has_room_for_optional()) co_return absl::OkStatus();
  GW_CO_ASSIGN_OR_RETURN(Descriptor socket, co_await Invite(call, backend.port));
  if (!socket) co_return absl::OkStatus();
  const auto session = std::make_shared<MemorySession>(backend.memory, std::move(socket));
  const Signal::Subscription notices = session->notice_queued().Subscribe(call.waker());
  backend.sessions.Add(id, session);
  const absl::Cleanup end = [&] { backend.sessions.Remove(id, *session); };
  GW_CO_RETURN_IF_ERROR(co_await call.Write());
  call.StartConcurrentReader(ReadReleases(call, session));
  while (!session->ended()) {
    GW_CO_RETURN_IF_ERROR(
        co_await (TakeNotices(*session, call.response()) ? call.Write() : call.Sleep()));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> CarryUpload(StripeCall& call, StripeSet& set, uint32_t stripe) {
  GW_CO_RETURN_IF_ERROR(co_await call.Write());
  while (true) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read());
    if (!more) co_return absl::OkStatus();
    // If the upload has failed, its data is dropped, so that the client learns the cause from the
    // upload's own call.
    while (set.slot(stripe).data && !set.ended()) GW_CO_RETURN_IF_ERROR(co_await call.Sleep());
    set.Fill(stripe, call.request().data());
  }
}

Task<absl::Status> CarryDownload(StripeCall& call, StripeSet& set, uint32_t stripe) {
  const auto is_needed = [&] {
    return set.ended() ? absl::CancelledError("the download has ended") : absl::OkStatus();
  };
  while (!set.ended()) {
    if (const std::optional<absl::Cord> data = set.slot(stripe).data) {
      call.response().set_data(*data);
      GW_CO_RETURN_IF_ERROR(co_await call.Write(IoTimeout::kUnlimited, is_needed));
      set.Empty(stripe);
    } else {
      GW_CO_RETURN_IF_ERROR(co_await call.Sleep());
    }
  }
  co_return absl::OkStatus();
}

// Returns null if no bundle has this key in time.
Task<absl::StatusOr<std::shared_ptr<StripeSet>>> AwaitSet(StripeSets& sets, StripeCall& call) {
  const Signal::Subscription additions = sets.added().Subscribe(call.waker());
  const Time deadline = After(Clock::now(), kWaitForKey);
  while (true) {
    std::shared_ptr<StripeSet> set = sets.Find(call.request().key());
    if (set || Clock::now() >= deadline) co_return set;
    GW_CO_RETURN_IF_ERROR(co_await call.Sleep(deadline));
  }
}

Task<absl::Status> ServeStripe(Backend& backend, StripeCall& call) {
  GW_CO_RETURN_IF_ERROR((co_await call.Read()).status());
  const uint32_t stripe = call.request().number();
  if (stripe == 0 || stripe > wire::kMaxStripes) {
    co_return Error(Reason::kInvalidRequest, "the stripe's number is ", stripe, ": use 1 to ",
                    wire::kMaxStripes);
  }
  GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<StripeSet> set,
                         co_await AwaitSet(backend.stripes, call));
  if (!set || !backend.calls.has_room_for_optional() || !backend.memory.HasRoomToWait())
    co_return absl::OkStatus();
  const bool is_upload = set->direction() == StripeSet::Direction::kUpload;
  const std::shared_ptr<void> counted = backend.stripes.TryCountStripe();
  const MemoryBudget::Pin buffers =
      backend.memory.TryChargeBuffers(kChunkBytes + (is_upload ? BytesBufferedBy(backend) : 0));
  const Signal::Subscription changes = set->changed().Subscribe(call.waker());
  if (!counted || !buffers || !set->Open(stripe)) co_return absl::OkStatus();
  const absl::Cleanup close = [&] { set->Close(stripe); };
  co_return co_await (is_upload ? CarryUpload : CarryDownload)(call, *set, stripe);
}

struct TransportService final : ServiceOf<v1::Transport> {
  using ServiceOf::ServiceOf;

  // Neither gives access to anything. The calls that they serve check their own tokens.
  GW_BIDI_METHOD(ShareMemory, kRead, ServeShareMemory)
  GW_BIDI_METHOD(Stripe, kRead, ServeStripe)
  GW_UPLOAD_METHOD(PutShare, kContribute, ServePutShare)
  GW_DOWNLOAD_METHOD(GetShare, kRead, ServeGetShare)
};

}  // namespace

std::unique_ptr<grpc::Service> NewTransportService(Backend& backend) {
  return std::make_unique<TransportService>(backend);
}

}  // namespace gradwire::server
