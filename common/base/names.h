// Validation of the names, labels and metadata that callers supply, and the formats of shard names,
// ids. The server and the C++ client share these rules.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "gradwire/model.h"

namespace gradwire {

// Checks a model, group, table or worker name against [A-Za-z0-9_][A-Za-z0-9_.:-]{0,127}. `kind`,
// such as "model", appears in the error message.
absl::Status CheckName(std::string_view kind, std::string_view name);

// Identifies one of the `count` servers that a model or a group is split across.
struct Shard {
  uint32_t index = 0;
  uint32_t count = 1;
};

// Returns the name of a shard's part of a model or a group, such as "resnet@1of4". With only one
// shard, returns `name` unchanged.
std::string NameOnShard(Shard shard, std::string_view name);
// The inverse of NameOnShard. Returns the only shard if `name` has no suffix that it can parse.
Shard ShardOf(std::string_view name);
// Returns `name` without its shard suffix: "resnet" for "resnet@1of4".
inline std::string_view WholeName(std::string_view name) { return name.substr(0, name.find('@')); }
// Whether `name` has a shard suffix.
inline bool NamesShard(std::string_view name) { return WholeName(name) != name; }
// Like CheckName, but also accepts the shard suffix that NameOnShard adds to a model or group name.
absl::Status CheckShardableName(std::string_view kind, std::string_view name);
// Returns the error for a server that holds `held`, but was asked for `asked`, which is a different
// part of the same model or group. Either name may be the unsharded one.
absl::Status WrongShard(std::string_view kind, std::string_view held, std::string_view asked);

// Searches a sorted map for a sibling of `name`: a key that differs from `name` only in its shard
// suffix, which either may lack. Returns an iterator to that entry, or map.end().
template <typename Map>
auto FindSibling(Map& map, std::string_view name) {
  const std::string whole(WholeName(name));
  if (const auto found = map.find(whole); found != map.end() && whole != name) return found;
  const auto found = map.lower_bound(whole + '@');
  const bool is_sibling =
      found != map.end() && WholeName(found->first) == whole && found->first != name;
  return is_sibling ? found : map.end();
}

// Checks a tag, a request id or a metric name. These may be any text up to kMaxNameBytes long.
absl::Status CheckLabel(std::string_view kind, std::string_view label);

// Checks that a version or round number set by a caller is at most kMaxNumber.
absl::Status CheckNumber(std::string_view field, uint64_t number);

// Returns the total bytes of the keys and values.
size_t SizeOf(const Metadata& metadata);
// Checks the number of entries and their total size against the protocol's limits.
absl::Status CheckMetadata(const Metadata& metadata);

// Returns the total bytes of the names and numbers.
size_t SizeOf(const Schedule& schedule);
// Checks that the schedule is within its size limit, and that all its numbers are finite.
absl::Status CheckSchedule(const Schedule& schedule);

// When the values of tensor NAME are sent along with gradients or optimizer state, they are named
// "value/NAME".
inline constexpr std::string_view kValuePrefix = "value/";

// Returns 16 random hexadecimal digits, for use as an epoch, a model id or a request id.
std::string RandomId();

}  // namespace gradwire
