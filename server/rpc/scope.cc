#include "server/rpc/scope.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/names.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire::server {
namespace {

std::optional<Access> AccessNamed(std::string_view word) {
  if (word == "read-only") return Access::kRead;
  if (word == "contribute") return Access::kContribute;
  return word == "read-write" ? std::optional(Access::kWrite) : std::nullopt;
}

bool IsNamePattern(std::string_view pattern) {
  return pattern == "*" || CheckName("", absl::StripSuffix(pattern, "*")).ok();
}

bool MatchesAnyPattern(const std::vector<std::string>& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) {
    return absl::ConsumeSuffix(&pattern, "*") ? name.starts_with(pattern) : name == pattern;
  });
}

}  // namespace

bool Scope::IsKeyword(std::string_view word) {
  return AccessNamed(word) || word.starts_with("worker=") || word.starts_with("models=") ||
         word.starts_with("groups=") || word.starts_with("tables=");
}

std::optional<Scope> Scope::Parse(std::span<const std::string> words) {
  Scope scope;
  const std::map<std::string, Patterns*> limits = {{"worker", &scope.workers_},
                                                   {"models", &scope.models_},
                                                   {"groups", &scope.groups_},
                                                   {"tables", &scope.tables_}};
  std::optional<Access> access;
  for (const std::string& word : words) {
    if (const std::optional<Access> named = AccessNamed(absl::AsciiStrToLower(word))) {
      if (std::exchange(access, named)) return std::nullopt;
      continue;
    }
    const std::pair<std::string, std::string> parts = absl::StrSplit(word, absl::MaxSplits('=', 1));
    const auto limit = limits.find(absl::AsciiStrToLower(parts.first));
    if (limit == limits.end() || !limit->second->empty()) return std::nullopt;
    *limit->second = absl::StrSplit(parts.second, ',');
    if (!std::ranges::all_of(*limit->second, IsNamePattern)) return std::nullopt;
  }
  scope.access_ = access.value_or(Access::kWrite);
  // A contributor that could take any name could take every seat, so that must be asked for.
  if (scope.access_ == Access::kContribute && scope.workers_.empty()) return std::nullopt;
  return scope;
}

absl::Status Scope::Check(const Claim& claim) const {
  using enum Claim::Kind;
  if (access_ == Access::kRead && claim.access != Access::kRead) {
    return Error(Reason::kReadOnly,
                 "the token is read-only, and this call changes the server: use a read-write one");
  }
  if (claim.kind != kNothing && !(models_.empty() && groups_.empty() && tables_.empty())) {
    const auto [kind, names] = claim.kind == kModel   ? std::pair("model", &models_)
                               : claim.kind == kGroup ? std::pair("group", &groups_)
                                                      : std::pair("table", &tables_);
    if (const std::string_view name = WholeName(claim.name); !MatchesAnyPattern(*names, name)) {
      return Error(Reason::kOutOfScope, "the token is limited to ",
                   names->empty() ? absl::StrCat("no ", kind, "s")
                                  : absl::StrCat(kind, "s=", absl::StrJoin(*names, ",")),
                   ", so it may not use ", kind, " ", Quoted(name), ": ask for one that may");
    }
  }
  if (claim.access > access_) {
    return Error(Reason::kOutOfScope, "the token is limited to contributing, so it may not ",
                 claim.deed, ": leave that to a client that has a read-write token");
  }
  if (workers_.empty()) return absl::OkStatus();
  // Only the pattern * matches the name *.
  const std::optional<std::string> worker = claim.over_others ? "*" : claim.worker;
  if (!worker || MatchesAnyPattern(workers_, *worker)) return absl::OkStatus();
  return Error(Reason::kOutOfScope, "the token is limited to worker=", absl::StrJoin(workers_, ","),
               ", so it may not ",
               claim.over_others ? absl::StrCat(claim.deed, ": use a token without that limit")
                                 : absl::StrCat("act as ", Quoted(*worker),
                                                ": connect with such a name, or with none"));
}

}  // namespace gradwire::server
