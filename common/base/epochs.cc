#include "common/base/epochs.h"

#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/base/names.h"

namespace gradwire {
namespace {

struct EpochParts {
  explicit EpochParts(std::string_view epoch) {
    const std::vector<std::string_view> parts = absl::StrSplit(epoch, '.');
    first = parts[0];
    if (parts.size() != 4 || !absl::SimpleAtoi(parts[1], &count) ||
        !absl::SimpleAtoi(parts[2], &kept)) {
      count = kept = 0;
    }
  }

  std::string_view first;
  uint64_t count = 0;
  uint64_t kept = 0;
};

}  // namespace

std::string NextEpoch(std::string_view epoch, uint64_t kept) {
  const EpochParts parts(epoch);
  // The count alone could repeat, if the server crashes again before its next checkpoint.
  return absl::StrCat(parts.first, ".", parts.count + 1, ".", kept, ".", RandomId().substr(0, 12));
}

bool IsUndoneIn(std::string_view epoch, const Version& version) {
  if (epoch.empty() || version.epoch.empty() || epoch == version.epoch) return false;
  const std::vector<std::string_view> ours = absl::StrSplit(epoch, ',');
  const std::vector<std::string_view> theirs = absl::StrSplit(version.epoch, ',');
  if (ours.size() != theirs.size()) return true;
  for (size_t shard = 0; shard < ours.size(); ++shard) {
    const EpochParts now(ours[shard]);
    const EpochParts then(theirs[shard]);
    if (now.first != then.first) return true;
    if (ours[shard] == theirs[shard] || then.count > now.count) continue;
    if (version.number > now.kept || then.count + 1 < now.count) return true;
  }
  return false;
}

bool IsRestored(const Version& version) {
  const EpochParts parts(version.epoch);
  return parts.count > 0 && parts.kept == version.number;
}

}  // namespace gradwire
