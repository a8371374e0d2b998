#include "common/base/names.h"

#include <algorithm>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "common/base/limits.h"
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

absl::Status CheckLabel(std::string_view kind, std::string_view label) {
  if (label.size() <= kMaxNameBytes) return absl::OkStatus();
  return Error(Reason::kLimitExceeded, kind, " ", Quoted(label), " has ", label.size(),
               " bytes: shorten it to ", kMaxNameBytes);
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

std::string RandomId() {
  absl::BitGen random;
  return absl::StrCat(absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16));
}

}  // namespace gradwire
