// Spreads the chunks of one large bundle over several connections. A single connection is served by
// one core at each end, which limits it far below a fast link, above all with TLS.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "absl/strings/cord.h"
#include "client/cpp/transport/stream.h"

namespace gradwire::internal {

// The Transport.Stripe calls of one bundle. The server may decline any of them.
class Stripes {
 public:
  Stripes(Connection& connection, Stream::Options options, const std::string& key);

  // For a download: returns the next data of stripe `number`, or nullopt if the stripe is lost.
  std::optional<absl::Cord> Read(uint32_t number);

  // For an upload: returns the number of the next stripe that the server has accepted, or 0.
  uint32_t Next();
  // Starts to send `data` on stripe `number`. Returns false if the stripe is lost.
  bool Write(uint32_t number, const absl::Cord& data);
  // Waits until the server has taken all the data. Returns false if a stripe was lost.
  bool Finish();

 private:
  std::deque<Stream> streams_;
  size_t last_used_ = 0;
};

}  // namespace gradwire::internal
