#include "client/cpp/transport/call.h"

#include "client/cpp/transport/shared_memory.h"
#include "common/wire/transport.h"

namespace gradwire::internal {
namespace {

const google::protobuf::FieldDescriptor* ChunkFieldOf(const Message& message) {
  return message.GetDescriptor()->FindFieldByName("chunk");
}

Stream::Options WithHeaders(Stream::Options options, Headers headers, Connection& connection) {
  options.headers = std::move(headers);
  if (SharedMemory* memory = connection.shared_memory()) {
    memory->Refresh();
    options.headers.emplace_back(wire::kSessionHeader, memory->session_id());
  }
  if (connection.stripes() > 0) options.headers.emplace_back(wire::kStripesHeader, "1");
  return options;
}

}  // namespace

v1::TensorChunk& MutableChunk(Message& message) {
  return google::protobuf::DownCastMessage<v1::TensorChunk>(
      *message.GetReflection()->MutableMessage(&message, ChunkFieldOf(message)));
}

bool HasChunk(const Message& message) {
  const google::protobuf::FieldDescriptor* field = ChunkFieldOf(message);
  return field != nullptr && message.GetReflection()->HasField(message, field);
}

Call::Call(Connection& connection, std::string_view method, CancelScope* scope,
           std::function<void()> while_waiting, Headers headers)
    : connection_(connection),
      options_{{&own_scope_, scope}, std::move(while_waiting)},
      stream_(connection, method, WithHeaders(options_, std::move(headers), connection)) {}

bool Call::Read(Message& message) {
  if (lost_bytes_ || !stream_.Read(message)) return false;
  if (!HasChunk(message) || Resolve(MutableChunk(message))) return true;
  LoseBytes();
  return false;
}

absl::Status Call::Finish() {
  stripes_.reset();
  absl::Status status = stream_.Finish();
  // A proxy may spread one client's calls over several servers, and only one has the session.
  if (ReasonOf(status) == Reason::kNoSession && connection_.shared_memory() != nullptr)
    connection_.shared_memory()->GiveUp();
  if (!lost_bytes_ || ReasonOf(status)) return status;
  return absl::UnavailableError("the connection that carried the tensors' bytes was lost");
}

absl::Status Call::Abandon(absl::Status why) {
  Cancel();
  Finish().IgnoreError();
  return why;
}

bool Call::Resolve(v1::TensorChunk& chunk) {
  if (!chunk.stripe_key().empty()) stripes_.emplace(connection_, options_, chunk.stripe_key());
  std::optional<absl::Cord> data = chunk.data();
  if (chunk.has_shared()) {
    SharedMemory* memory = connection_.shared_memory();
    const std::shared_ptr<MemorySession> session = memory != nullptr ? memory->session() : nullptr;
    data = session ? session->Borrow(chunk.shared()) : std::nullopt;
  } else if (chunk.stripe() != 0) {
    data = stripes_ ? stripes_->Read(chunk.stripe()) : std::nullopt;
  }
  if (!data) return false;
  chunk.set_data(*data);
  chunk.clear_shared();
  chunk.clear_stripe();
  chunk.clear_stripe_key();
  if (chunk.last()) stripes_.reset();
  return true;
}

void Call::LoseBytes() {
  lost_bytes_ = true;
  Cancel();
}

}  // namespace gradwire::internal
