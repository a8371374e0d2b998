#include "client/cpp/transport/stream.h"

#include <deque>

#include "grpc/event_engine/event_engine.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"
#include "grpcpp/support/client_callback.h"

namespace gradwire::internal {
namespace {

using Serializer = grpc::SerializationTraits<Message>;

// Reading ahead stops at one large message, or at this many small ones. Reading past a small
// response is how a thread that is still uploading learns that the call has ended.
constexpr size_t kMessagesAhead = 4;
constexpr size_t kLargeMessageBytes = 64 << 10;

// gRPC ends a cancelled call at once, unless it is in the middle of a write to a stalled socket.
constexpr absl::Duration kPatienceAfterCancel = absl::Milliseconds(100);

}  // namespace

// The part of a call that gRPC uses. It keeps itself alive until gRPC is done with it, which may be
// long after its Stream has been cancelled and destroyed.
struct Stream::Reactor final : grpc::ClientBidiReactor<grpc::ByteBuffer, grpc::ByteBuffer> {
  // Reading starts only now. An earlier read could take a proxy's error page for an empty message.
  void OnReadInitialMetadataDone(bool /*ok*/) override {
    Advance([&] { reading = false; });
  }

  void OnReadDone(bool ok) override {
    Advance([&] {
      reading = false;
      ended = !ok;
      if (ok && !finishing) arrived.emplace_back().Swap(&arriving);
    });
  }

  void OnWriteDone(bool ok) override {
    // The message may point into the caller's tensors, which the caller is waiting to get back.
    leaving.Clear();
    Advance([&] {
      writing = false;
      may_write &= ok;
    });
  }

  void OnWritesDoneDone(bool ok) override { OnWriteDone(ok); }

  void OnDone(const grpc::Status& final) override {
    const std::shared_ptr<Reactor> last = std::move(self);
    absl::MutexLock lock(mutex);
    status = final;
  }

  // Makes a change under the lock. Then starts a read unless enough messages are waiting, or lets
  // gRPC finish the call if no operation can follow.
  void Advance(absl::FunctionRef<void()> change) {
    bool reads = false;
    bool lets_go = false;
    {
      absl::MutexLock lock(mutex);
      change();
      const bool has_enough = arrived.size() >= kMessagesAhead ||
                              (!arrived.empty() && arrived.back().Length() >= kLargeMessageBytes);
      reads = !reading && !ended && !has_enough;
      reading |= reads;
      lets_go = finishing && ended && !writing && std::exchange(held, false);
    }
    if (reads) StartRead(&arriving);
    if (lets_go) RemoveHold();
  }

  std::shared_ptr<Reactor> self;
  std::shared_ptr<grpc::ClientContext> context;
  grpc::ByteBuffer arriving;
  grpc::ByteBuffer leaving;

  // The mutex guards all the members after it.
  absl::Mutex mutex;
  std::deque<grpc::ByteBuffer> arrived;
  bool reading = true;
  bool writing = false;
  bool may_write = true;
  // True once the server has sent all that it will.
  bool ended = false;
  bool cancelled = false;
  bool finishing = false;
  // While the call is held, threads other than gRPC's may start operations.
  bool held = true;
  std::optional<grpc::Status> status;
};

Stream::Stream(Connection& connection, std::string_view method, const Options& options)
    : reactor_(std::make_shared<Reactor>()),
      context_(connection, options.scopes, [this] { Update([&] { reactor_->cancelled = true; }); }),
      while_waiting_(options.while_waiting),
      writes_in_background_(options.stripe > 0) {
  for (const auto& [name, value] : options.headers) context_.get()->AddMetadata(name, value);
  reactor_->self = reactor_;
  reactor_->context = context_.share();
  grpc::GenericStub(connection.channel(options.stripe))
      .PrepareBidiStreamingCall(context_.get(), absl::StrCat("/gradwire.v1.", method), {},
                                reactor_.get());
  reactor_->AddHold();
  reactor_->StartCall();
}

Stream::~Stream() {
  Cancel();
  Finish().IgnoreError();
}

bool Stream::Write(const Message& message, bool last) {
  grpc::ByteBuffer bytes;
  bool owns_bytes = false;
  if (!Serializer::Serialize(message, &bytes, &owns_bytes).ok() || !BeginWrite(last)) return false;
  reactor_->leaving.Swap(&bytes);
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  const auto start = [reactor = reactor_.get(), options] {
    reactor->StartWrite(&reactor->leaving, options);
  };
  if (writes_in_background_) {
    grpc_event_engine::experimental::GetDefaultEventEngine()->Run(start);
  } else {
    start();
  }
  return true;
}

void Stream::EndSending() {
  if (BeginWrite(/*last=*/true)) reactor_->StartWritesDone();
}

bool Stream::Read(Message& message) {
  Reactor& call = *reactor_;
  grpc::ByteBuffer bytes;
  call.Advance([&] {
    Wait([&] { return call.ended || !call.arrived.empty(); });
    if (call.arrived.empty()) return;
    bytes.Swap(&call.arrived.front());
    call.arrived.pop_front();
  });
  if (!bytes.Valid()) return false;
  malformed_ = malformed_ || !Serializer::Deserialize(&bytes, &message).ok();
  if (malformed_) Cancel();
  return !malformed_;
}

bool Stream::HasMessage() const {
  absl::MutexLock lock(reactor_->mutex);
  return !reactor_->arrived.empty();
}

absl::Status Stream::Finish() {
  Reactor& call = *reactor_;
  bool first = false;
  call.Advance([&] {
    first = !std::exchange(call.finishing, true);
    call.arrived.clear();
  });
  const auto is_done = [&] { return call.status.has_value(); };
  absl::MutexLock lock(call.mutex);
  Wait(is_done);
  if (first) call.mutex.AwaitWithTimeout(absl::Condition(&is_done), kPatienceAfterCancel);
  if (malformed_) return absl::UnavailableError("the server sent a malformed message");
  return call.status ? context_.Translate(*call.status) : absl::CancelledError("Cancelled");
}

bool Stream::Await(absl::FunctionRef<bool()> ready) {
  absl::MutexLock lock(reactor_->mutex);
  Wait([&] { return reactor_->ended || ready(); });
  return !reactor_->ended && !reactor_->cancelled;
}

void Stream::Update(absl::FunctionRef<void()> change) {
  absl::MutexLock lock(reactor_->mutex);
  change();
}

void Stream::Wait(absl::FunctionRef<bool()> ready) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  absl::Mutex& mutex = reactor_->mutex;
  const auto may_go_on = [&] { return reactor_->cancelled || ready(); };
  const absl::Duration pause = while_waiting_ ? absl::Milliseconds(50) : absl::InfiniteDuration();
  while (!mutex.AwaitWithTimeout(absl::Condition(&may_go_on), pause)) {
    mutex.unlock();
    while_waiting_();
    mutex.lock();
  }
}

bool Stream::BeginWrite(bool last) {
  Reactor& call = *reactor_;
  absl::MutexLock lock(call.mutex);
  Wait([&] { return !call.writing; });
  if (call.cancelled || call.ended || !call.may_write) return false;
  call.writing = true;
  call.may_write = !last;
  return true;
}

}  // namespace gradwire::internal
