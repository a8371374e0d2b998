#include "client/cpp/transport/stripes.h"

#include "gradwire/v1/transport.pb.h"

namespace gradwire::internal {

Stripes::Stripes(Connection& connection, Stream::Options options, const std::string& key) {
  v1::StripeRequest request;
  request.set_key(key);
  for (options.stripe = 1; options.stripe <= connection.stripes(); ++options.stripe) {
    request.set_number(options.stripe);
    streams_.emplace_back(connection, "Transport/Stripe", options).Write(request);
  }
}

std::optional<absl::Cord> Stripes::Read(uint32_t number) {
  v1::StripeResponse response;
  if (number > streams_.size() || !streams_[number - 1].Read(response)) return std::nullopt;
  return response.data();
}

uint32_t Stripes::Next() {
  for (size_t tried = 0; tried < streams_.size(); ++tried) {
    last_used_ = last_used_ % streams_.size() + 1;
    // The message with which the server accepts a stripe is never read.
    if (streams_[last_used_ - 1].HasMessage()) return last_used_;
  }
  return 0;
}

bool Stripes::Write(uint32_t number, const absl::Cord& data) {
  v1::StripeRequest request;
  request.set_data(data);
  return streams_[number - 1].Write(request);
}

bool Stripes::Finish() {
  bool delivered = true;
  for (Stream& stream : streams_) {
    if (!stream.HasMessage()) continue;
    stream.EndSending();
    delivered &= stream.Finish().ok();
  }
  return delivered;
}

}  // namespace gradwire::internal
