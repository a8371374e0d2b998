// A Call whose messages Python serializes and parses. The message types come from protobuf's
// descriptors, so the extension has no code for any one method.
#pragma once

#include <memory>
#include <string_view>

#include "client/cpp/transport/call.h"

namespace gradwire::native {

using internal::Message;

class Rpc {
 public:
  // `method` is as in "Weights/Push".
  static absl::StatusOr<std::shared_ptr<Rpc>> Start(
      std::shared_ptr<internal::Connection> connection, std::string_view method,
      internal::Headers headers);
  Rpc(std::shared_ptr<internal::Connection> connection, std::string_view method,
      const google::protobuf::MethodDescriptor& types, internal::Headers headers);

  internal::Call& call() { return call_; }
  const BufferPool& pool() const { return connection_->pool(); }
  absl::StatusOr<std::unique_ptr<Message>> ParseRequest(std::string_view bytes) const;
  std::unique_ptr<Message> NewResponse() const;

 private:
  const std::shared_ptr<internal::Connection> connection_;
  const google::protobuf::MethodDescriptor& types_;
  internal::Call call_;
};

// Connection::Probe, which a signal handler can end by raising. If no connection is made in time,
// it fails with DEADLINE_EXCEEDED.
absl::Status Probe(internal::Connection& connection, Seconds timeout);

}  // namespace gradwire::native
