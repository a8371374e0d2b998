#pragma once

#include <memory>

#include "client/cpp/connection.h"
#include "client/cpp/incoming.h"
#include "client/cpp/outgoing.h"

namespace gradwire::internal {

inline v1::Contributor NewContributor(Connection& connection, double weight,
                                      const Metrics& metrics) {
  v1::Contributor contributor;
  contributor.set_worker(connection.options().worker);
  contributor.set_request_id(connection.NewRequestId());
  contributor.set_weight(weight);
  contributor.mutable_metrics()->insert(metrics.begin(), metrics.end());
  return contributor;
}

// A Step or AllReduce call that carries one exchange after another, and is opened anew after one
// fails. One thread at a time.
template <typename Request, typename Response>
class Exchanges {
 public:
  using Stream = grpc::ClientReaderWriter<Request, Response>;
  using Method = std::unique_ptr<Stream> (v1::Reduce::Stub::*)(grpc::ClientContext*);

  Exchanges(Connection& connection, Method method) : connection_(connection), method_(method) {}
  ~Exchanges() {
    if (stream_) Abandon(absl::OkStatus()).IgnoreError();
  }

  // The last response, which has the result.
  absl::StatusOr<Response> Run(const Request& header, const Outgoing& outgoing,
                               Incoming& incoming) {
    if (!stream_) {
      context_ = std::make_unique<Context>(connection_);
      stream_ = (connection_.reduce().*method_)(context_->get());
    }
    absl::Status status = outgoing.WriteTo(*stream_, header, connection_.pool());
    for (Response response; status.ok() && stream_->Read(&response);) {
      if (response.has_chunk()) status = incoming.Add(response.chunk());
      if (status.ok() && response.has_result()) return response;
    }
    if (!status.ok()) return Abandon(status);
    status = context_->Translate(stream_->Finish());
    Reset();
    return status.ok() ? absl::UnavailableError("the server ended the call early") : status;
  }

 private:
  absl::Status Abandon(const absl::Status& why) {
    context_->Abandon(*stream_, why).IgnoreError();
    Reset();
    return why;
  }

  void Reset() {
    stream_.reset();
    context_.reset();
  }

  Connection& connection_;
  const Method method_;
  std::unique_ptr<Context> context_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace gradwire::internal
