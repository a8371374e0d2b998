#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <optional>
#include <vector>

#include "client/process/process.h"
#include "gradwire/client.h"

namespace gradwire {

// A model of one tensor, "w".
struct OneTensor {
  explicit OneTensor(float value, size_t size = 1) : values(size, value) {}

  std::vector<MutableTensorView> targets() { return {MutableView("w", {values.size()}, values)}; }
  std::vector<TensorView> sources() const { return {View("w", {values.size()}, values)}; }
  bool Holds(float value) const { return std::ranges::count(values, value) == std::ssize(values); }

  std::vector<float> values;
};

// A port that is bound but not listening, so that nothing else takes it while a server restarts.
struct ReservedPort {
  ReservedPort() {
    const int on = 1;
    sockaddr_in own{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof own;
    setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    EXPECT_EQ(bind(holder, reinterpret_cast<sockaddr*>(&own), size), 0);
    getsockname(holder, reinterpret_cast<sockaddr*>(&own), &size);
    address = "127.0.0.1:" + std::to_string(ntohs(own.sin_port));
  }
  ReservedPort(const ReservedPort&) = delete;
  ~ReservedPort() { close(holder); }

  const int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string address;
};

// Each test has a server process of its own.
class ServerTest : public testing::Test {
 protected:
  static OptimizerOptions PlainSgd(RoundPolicy round = {.size = 1}) {
    return {.training = {{{.all_remaining = true, .learning_rate = 1}}, round}};
  }

  Client NewClient(const ClientOptions& options = {}) const {
    return Connect(address_, options).value();
  }

  void RestartServer() {
    server_.reset();
    server_ = std::make_unique<LocalServer>(LocalServer::Start({}, address_).value());
  }

  const ReservedPort port_;
  std::unique_ptr<LocalServer> server_ =
      std::make_unique<LocalServer>(LocalServer::Start({}, port_.address).value());
  const std::string address_ = server_->address;
  const Client client_ = NewClient();
};

}  // namespace gradwire
