#include "common/base/names.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "gradwire/error.h"

namespace gradwire {

absl::Status CheckName(std::string_view kind, std::string_view name) {
  const auto may_start = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  const auto may_follow = [&](char c) { return may_start(c) || c == '.' || c == ':' || c == '-'; };
  if (!name.empty() && name.size() <= kMaxNameBytes && may_start(name.front()) &&
      std::ranges::all_of(name, may_follow)) {
    return absl::OkStatus();
  }
  return Error(Reason::kInvalidName, Quoted(name), " is not a valid ", kind, " name: use 1 to ",
               kMaxNameBytes, " of A-Z a-z 0-9 _ . : - and start with a letter, a digit or _");
}

std::string NameOnShard(Shard shard, std::string_view name) {
  if (shard.count == 1) return std::string(name);
  return absl::StrCat(name, "@", shard.index, "of", shard.count);
}

Shard ShardOf(std::string_view name) {
  if (!NamesShard(name)) return {};
  const std::pair<std::string_view, std::string_view> numbers =
      absl::StrSplit(name.substr(WholeName(name).size() + 1), "of");
  Shard shard;
  const bool parses = absl::SimpleAtoi(numbers.first, &shard.index) &&
                      absl::SimpleAtoi(numbers.second, &shard.count);
  return parses ? shard : Shard();
}

absl::Status CheckShardableName(std::string_view kind, std::string_view name) {
  const std::string_view whole = WholeName(name);
  GW_RETURN_IF_ERROR(CheckName(kind, whole));
  if (whole == name) return absl::OkStatus();
  const Shard shard = ShardOf(name);
  if (shard.index < shard.count && shard.count <= kMaxShards && NameOnShard(shard, whole) == name)
    return absl::OkStatus();
  return Error(Reason::kInvalidName, CheckName(kind, name).message(),
               ". An @ is allowed only before a shard's index and count, as in @0of4");
}

absl::Status WrongShard(std::string_view kind, std::string_view held, std::string_view asked) {
  const auto describe = [](std::string_view name) -> std::string {
    if (!NamesShard(name)) return "the whole";
    return "shard " + absl::StrReplaceAll(name.substr(name.find('@') + 1), {{"of", " of "}});
  };
  return Error(Reason::kWrongShard, "this server is asked for ", describe(asked), " of ", kind, " ",
               Quoted(WholeName(asked)), ", and holds ", describe(held), ", as ", Quoted(held),
               ": connect to the same servers, in the same order, as the client that made it");
}

absl::Status CheckLabel(std::string_view kind, std::string_view label) {
  if (label.size() <= kMaxNameBytes) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, kind, " ", Quoted(label), " has ", label.size(),
               " bytes: shorten it to ", kMaxNameBytes);
}

absl::Status CheckNumber(std::string_view field, uint64_t number) {
  if (number <= kMaxNumber) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, field, " is ", number, ": use at most ", kMaxNumber);
}

size_t SizeOf(const Metadata& metadata) {
  size_t bytes = 0;
  for (const auto& [key, value] : metadata) bytes += key.size() + value.size();
  return bytes;
}

absl::Status CheckMetadata(const Metadata& metadata) {
  if (metadata.size() <= kMaxMetadataEntries && SizeOf(metadata) <= kMaxMetadataBytes) {
    return absl::OkStatus();
  }
  return Error(Reason::kLimitExceeded, "the metadata has ", metadata.size(), " entries and ",
               FormatBytes(SizeOf(metadata)), ", and the limits are ", kMaxMetadataEntries, " and ",
               FormatBytes(kMaxMetadataBytes), ": send larger things as uint8 tensors");
}

size_t SizeOf(const Schedule& schedule) {
  size_t bytes = 0;
  for (const auto& [name, value] : schedule) bytes += name.size() + sizeof value;
  return bytes;
}

absl::Status CheckSchedule(const Schedule& schedule) {
  if (SizeOf(schedule) > kMaxScheduleBytes) {
    return Error(Reason::kLimitExceeded, "the schedule's names and numbers take more than ",
                 FormatBytes(kMaxScheduleBytes), ": send fewer");
  }
  for (const auto& [name, value] : schedule) {
    if (std::isfinite(value)) continue;
    return Error(Reason::kInvalidRequest, "the schedule's ", Quoted(name), " is ", value,
                 ": send a finite number, or leave it out");
  }
  return absl::OkStatus();
}

std::string RandomId() {
  absl::BitGen random;
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
}

}  // namespace gradwire
