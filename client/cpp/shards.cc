#include "client/cpp/shards.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_split.h"
#include "client/cpp/errors.h"
#include "client/cpp/merge_shards.h"
#include "common/base/limits.h"
#include "common/base/text.h"

namespace gradwire::internal {
namespace {

// Returns the name for a client that was given none, which is its default unless its token is
// limited to other names.
std::string NameForToken(Connection& connection) {
  const std::string& own = connection.options().worker;
  if (connection.token().empty()) return own;
  std::string allowed = CallUnary(connection, connection.admin(), &v1::Admin::Stub::GetIdentity,
                                  v1::GetIdentityRequest())
                            .value_or(v1::GetIdentityResponse())
                            .worker();
  if (!allowed.empty() && !allowed.ends_with('*')) return allowed;
  const std::string start = allowed.substr(0, allowed.find('*'));
  return own.starts_with(start) ? own : (start + own).substr(0, kMaxNameBytes);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Shards>> Shards::Open(std::span<const std::string> addresses,
                                                     ClientOptions options) {
  if (addresses.empty() || addresses.size() > kMaxShards) {
    return Error(Reason::kInvalidRequest, "there are ", addresses.size(),
                 " addresses: give one server's HOST:PORT, or the addresses of up to ", kMaxShards,
                 " shards");
  }
  for (const std::string& address : addresses) {
    if (std::ranges::count(addresses, address) == 1) continue;
    return Error(Reason::kInvalidRequest, Quoted(address),
                 " is listed twice: give each shard its own server");
  }
  auto shards = std::make_shared<Shards>();
  if (options.worker.empty()) {
    shards->default_name_ = DefaultWorkerName();
    options.worker = shards->default_name_.name;
  }
  shards->connections_.resize(addresses.size());
  const auto connect = [&](uint32_t shard) {
    GW_ASSIGN_OR_RETURN(shards->connections_[shard], Connection::Open(addresses[shard], options));
    return absl::OkStatus();
  };
  GW_RETURN_IF_ERROR(shards->ForEach(connect));
  if (shards->default_name_.name.empty()) return shards;
  options.worker = NameForToken(shards->first());
  if (options.worker != shards->default_name_.name) GW_RETURN_IF_ERROR(shards->ForEach(connect));
  return shards;
}

std::string Shards::NameOnShard(uint32_t shard, std::string_view name) const {
  return gradwire::NameOnShard({shard, size()}, name);
}

std::string Shards::IdOn(uint32_t shard, std::string_view id) const {
  const std::vector<std::string_view> ids = absl::StrSplit(id, ',');
  return std::string(ids.size() == size() ? ids[shard] : id);
}

Version Shards::VersionOn(uint32_t shard, const Version& version) const {
  return {version.number, IdOn(shard, version.epoch)};
}

absl::Status Shards::ForEach(absl::FunctionRef<absl::Status(uint32_t)> work,
                             CancelScope* scope) const {
  absl::Mutex mutex;
  absl::Status first_failure;
  const auto run = [&](uint32_t shard) {
    const absl::Status status = work(shard);
    if (status.ok()) return;
    absl::MutexLock lock(mutex);
    first_failure.Update(From(shard, status));
    if (scope != nullptr) scope->Cancel();
  };
  std::vector<std::jthread> others;
  for (uint32_t shard = 1; shard < size(); ++shard) others.emplace_back(run, shard);
  run(0);
  others.clear();
  return first_failure;
}

absl::StatusOr<ModelInfo> Shards::AtOneVersion(
    absl::FunctionRef<absl::StatusOr<ModelInfo>(uint32_t)> work) const {
  // Each attempt may transfer a whole model, so only a few are made.
  constexpr int kAttempts = 5;
  for (int attempt = 1;; ++attempt) {
    GW_ASSIGN_OR_RETURN(const std::vector<ModelInfo> parts, Map<ModelInfo>(work));
    if (AreSameVersion(parts)) return MergeShards(parts);
    if (attempt == kAttempts) return ShardsDiffer(parts);
  }
}

absl::Status Shards::From(uint32_t shard, const absl::Status& status) const {
  if (status.ok() || !several()) return status;
  return Reworded(status, absl::StrCat("shard ", shard, ": ", status.message()));
}

GroupState& Shards::GroupStateFor(std::string_view group) {
  absl::MutexLock lock(mutex_);
  return groups_[group];
}

}  // namespace gradwire::internal
