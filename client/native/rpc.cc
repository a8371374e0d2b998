#include "client/native/rpc.h"

#include <future>

#include "absl/strings/str_replace.h"
#include "client/native/python.h"
#include "google/protobuf/descriptor.h"

namespace gradwire::native {
namespace {

std::unique_ptr<Message> NewMessage(const google::protobuf::Descriptor* type) {
  return std::unique_ptr<Message>(
      google::protobuf::MessageFactory::generated_factory()->GetPrototype(type)->New());
}

}  // namespace

absl::StatusOr<std::shared_ptr<Rpc>> Rpc::Start(std::shared_ptr<internal::Connection> connection,
                                                std::string_view method,
                                                internal::Headers headers) {
  const auto* types = google::protobuf::DescriptorPool::generated_pool()->FindMethodByName(
      "gradwire.v1." + absl::StrReplaceAll(method, {{"/", "."}}));
  if (types == nullptr) {
    return absl::UnimplementedError(
        absl::StrCat("the extension does not know ", method, ": build it again"));
  }
  return std::make_shared<Rpc>(std::move(connection), method, *types, std::move(headers));
}

Rpc::Rpc(std::shared_ptr<internal::Connection> connection, std::string_view method,
         const google::protobuf::MethodDescriptor& types, internal::Headers headers)
    : connection_(std::move(connection)),
      types_(types),
      call_(
          *connection_, method, nullptr,
          [this] {
            if (!CheckSignals()) call_.Cancel();
          },
          std::move(headers)) {}

absl::StatusOr<std::unique_ptr<Message>> Rpc::ParseRequest(std::string_view bytes) const {
  std::unique_ptr<Message> request = NewMessage(types_.input_type());
  if (request->ParseFromString(bytes)) return request;
  return Error(Reason::kInvalidRequest, "the request is not a ", types_.input_type()->name());
}

std::unique_ptr<Message> Rpc::NewResponse() const { return NewMessage(types_.output_type()); }

absl::Status Probe(internal::Connection& connection, Seconds timeout) {
  const absl::Time deadline = absl::Now() + absl::Seconds(timeout.count());
  const absl::Duration pause = absl::Milliseconds(50);
  bool connected = false;
  do {
    connected = connection.channel(0)->WaitForConnected(
        absl::ToChronoTime(std::min(deadline, absl::Now() + pause)));
    if (!CheckSignals()) return absl::CancelledError();
  } while (!connected && absl::Now() < deadline);
  std::future<absl::Status> probe = std::async(std::launch::async, [&] {
    return connection.Probe(Seconds(absl::ToDoubleSeconds(deadline - absl::Now())));
  });
  while (probe.wait_for(absl::ToChronoMilliseconds(pause)) != std::future_status::ready) {
    if (!CheckSignals()) connection.scope().Cancel();
  }
  absl::Status status = probe.get();
  if (connected || !absl::IsUnavailable(status)) return status;
  return absl::DeadlineExceededError(status.message());
}

}  // namespace gradwire::native
