// What a token allows, and what a call asks for. docs/operations.md describes the limits.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace gradwire::server {

// The permission that a token grants or that a call requires. Each includes those before it.
enum class Access : uint8_t { kRead, kContribute, kWrite };

// What a call does, to what, and in whose name.
struct Claim {
  enum class Kind : uint8_t { kNothing, kModel, kGroup, kTable };

  Access access = Access::kRead;
  // Says why the call needs kWrite. It completes the sentence "... may not".
  std::string_view deed = "make this call";
  Kind kind = Kind::kNothing;
  std::string name;
  // Unset if the call acts in no worker's name.
  std::optional<std::string> worker;
  // True if the call acts on workers other than its caller.
  bool over_others = false;
};

// Decides whether one call's caller may do what a claim says. It may be called on any thread.
using Authority = std::function<absl::Status(const Claim&)>;

// The limits on one line of the token file.
class Scope {
 public:
  // Returns whether `word` has the form of an access level or a limit, and so cannot be a token.
  static bool IsKeyword(std::string_view word);
  // Parses the words that follow a token. Returns nullopt if they are malformed.
  static std::optional<Scope> Parse(std::span<const std::string> words);

  void MakeReadOnly() { access_ = Access::kRead; }
  // Fails with READ_ONLY or OUT_OF_SCOPE, naming the limit.
  absl::Status Check(const Claim& claim) const;
  // Returns the first of the worker names, or "" if they are not limited.
  std::string first_worker() const { return workers_.empty() ? "" : workers_.front(); }

 private:
  // Each is a name, or the start of names followed by *.
  using Patterns = std::vector<std::string>;

  Access access_ = Access::kWrite;
  // Empty if any name is allowed.
  Patterns workers_;
  // If all three are empty, any name is allowed.
  Patterns models_;
  Patterns groups_;
  Patterns tables_;
};

}  // namespace gradwire::server
