#include "client/cpp/transport/stream.h"

#include "grpc/event_engine/event_engine.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"

namespace gradwire::internal {
namespace {

using Serializer = grpc::SerializationTraits<Message>;

// Reading ahead stops at one large message, or at this many small ones. Reading past a small
// response is how a thread that is still uploading learns that the call has ended.
constexpr size_t kMessagesAhead = 4;
constexpr size_t kLargeMessageBytes = 64 << 10;

}  // namespace

Stream::Stream(Connection& connection, std::string_view method, const Options& options)
    : context_(connection, options.scopes),
      while_waiting_(options.while_waiting),
      writes_in_background_(options.stripe > 0) {
  for (const auto& [name, value] : options.headers) context_.get()->AddMetadata(name, value);
  grpc::GenericStub(connection.channel(options.stripe))
      .PrepareBidiStreamingCall(context_.get(), absl::StrCat("/gradwire.v1.", method), {}, this);
  // The hold lets threads other than gRPC's start operations. Finish removes it.
  AddHold();
  StartRead(&arriving_);
  StartCall();
}

Stream::~Stream() {
  while_waiting_ = nullptr;
  Cancel();
  Finish().IgnoreError();
}

bool Stream::Write(const Message& message, bool last) {
  grpc::ByteBuffer bytes;
  bool owns_bytes = false;
  if (!Serializer::Serialize(message, &bytes, &owns_bytes).ok() || !BeginWrite(last)) return false;
  leaving_.Swap(&bytes);
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  const auto start = [this, options] { StartWrite(&leaving_, options); };
  if (writes_in_background_) {
    grpc_event_engine::experimental::GetDefaultEventEngine()->Run(start);
  } else {
    start();
  }
  return true;
}

void Stream::EndSending() {
  if (BeginWrite(/*last=*/true)) StartWritesDone();
}

bool Stream::Read(Message& message) {
  grpc::ByteBuffer bytes;
  {
    absl::MutexLock lock(mutex_);
    Wait([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return ended_ || !arrived_.empty(); });
    if (arrived_.empty()) return false;
    bytes.Swap(&arrived_.front());
    arrived_.pop_front();
  }
  ReadAhead();
  malformed_ = malformed_ || !Serializer::Deserialize(&bytes, &message).ok();
  if (malformed_) Cancel();
  return !malformed_;
}

bool Stream::HasMessage() const {
  absl::MutexLock lock(mutex_);
  return !arrived_.empty();
}

absl::Status Stream::Finish() {
  bool first = false;
  Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    first = !std::exchange(finishing_, true);
    arrived_.clear();
  });
  ReadAhead();
  absl::MutexLock lock(mutex_);
  Wait([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return ended_ && !writing_; });
  if (first) {
    mutex_.unlock();
    RemoveHold();
    mutex_.lock();
  }
  Wait([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return status_.has_value(); });
  if (malformed_) return absl::UnavailableError("the server sent a malformed message");
  return context_.Translate(status_.value_or(grpc::Status::CANCELLED));
}

bool Stream::Await(absl::FunctionRef<bool()> ready) {
  absl::MutexLock lock(mutex_);
  Wait([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return ended_ || ready(); });
  return !ended_;
}

void Stream::Update(absl::FunctionRef<void()> change) {
  absl::MutexLock lock(mutex_);
  change();
}

void Stream::OnReadDone(bool ok) {
  Update([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    reading_ = false;
    ended_ = !ok;
    if (ok && !finishing_) arrived_.emplace_back().Swap(&arriving_);
  });
  ReadAhead();
}

void Stream::OnWriteDone(bool ok) {
  // The message may point into the caller's tensors, which the caller is waiting to get back.
  leaving_.Clear();
  absl::MutexLock lock(mutex_);
  writing_ = false;
  may_write_ &= ok;
}

void Stream::OnDone(const grpc::Status& status) {
  absl::MutexLock lock(mutex_);
  status_ = status;
}

void Stream::Wait(absl::FunctionRef<bool()> ready) {
  const absl::Duration pause = while_waiting_ ? absl::Milliseconds(50) : absl::InfiniteDuration();
  while (!mutex_.AwaitWithTimeout(absl::Condition(&ready), pause)) {
    mutex_.unlock();
    while_waiting_();
    mutex_.lock();
  }
}

bool Stream::BeginWrite(bool last) {
  absl::MutexLock lock(mutex_);
  Wait([this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !writing_; });
  if (ended_ || !may_write_) return false;
  writing_ = true;
  may_write_ = !last;
  return true;
}

void Stream::ReadAhead() {
  {
    absl::MutexLock lock(mutex_);
    const bool has_enough = arrived_.size() >= kMessagesAhead ||
                            (!arrived_.empty() && arrived_.back().Length() >= kLargeMessageBytes);
    if (reading_ || ended_ || has_enough) return;
    reading_ = true;
  }
  StartRead(&arriving_);
}

}  // namespace gradwire::internal
