#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace gradwire {

// While this lives, the thread that made it, and whatever that starts, is in a named network
// namespace, as `ip netns add` makes them.
class NetworkNamespace {
 public:
  static absl::StatusOr<std::unique_ptr<NetworkNamespace>> Enter(const std::string& name);
  ~NetworkNamespace();

  // Its first IPv4 address that is not loopback's.
  absl::StatusOr<std::string> Address() const;

 private:
  explicit NetworkNamespace(std::string name);

  const std::string name_;
  const int home_;
};

}  // namespace gradwire
