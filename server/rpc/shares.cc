#include "server/rpc/shares.h"

#include "common/base/limits.h"
#include "common/base/names.h"
#include "gradwire/error.h"

namespace gradwire::server {

absl::Status CheckTeam(const v1::TeamRank& team) {
  if (team.key().empty() || team.rank() >= team.size() || team.size() > kMaxWorkers) {
    return Error(Reason::kInvalidRequest, "the caller is rank ", team.rank(), " of ", team.size(),
                 ": give a team a key, and ranks below its size, which is at most ", kMaxWorkers);
  }
  return CheckLabel("the team's key", team.key());
}

std::shared_ptr<void> Shares::BeginPut(const std::string& key) {
  absl::MutexLock lock(mutex_);
  return uploaded_[key].uploading;
}

absl::Status Shares::Put(const v1::TeamRank& team, bool sharded, Share share) {
  absl::MutexLock lock(mutex_);
  Uploaded& uploaded = uploaded_[team.key()];
  if (!uploaded.by_rank.empty() && (uploaded.size != team.size() || uploaded.sharded != sharded)) {
    return Error(Reason::kInvalidRequest,
                 "the ranks of a team disagree on its size or on `sharded`: send the same on each");
  }
  uploaded.size = team.size();
  uploaded.sharded = sharded;
  uploaded.touched_at = Clock::now();
  uploaded.by_rank.insert_or_assign(team.rank(), std::move(share));
  return absl::OkStatus();
}

absl::StatusOr<JoinedShares> Shares::Take(std::string_view key) {
  std::vector<Share> shares;
  bool sharded = false;
  {
    absl::MutexLock lock(mutex_);
    const auto found = uploaded_.find(key);
    if (found == uploaded_.end()) return Gone();
    Uploaded& uploaded = found->second;
    if (uploaded.size == 0 || uploaded.by_rank.size() < uploaded.size) return Gone();
    for (auto& [rank, share] : uploaded.by_rank) shares.push_back(std::move(share));
    sharded = uploaded.sharded;
    uploaded_.erase(found);
  }
  return JoinShares(std::move(shares), sharded);
}

void Shares::Hold(std::string_view key, HeldReply reply) {
  absl::MutexLock lock(mutex_);
  held_.insert_or_assign(key, Held{std::make_shared<HeldReply>(std::move(reply))});
}

absl::StatusOr<std::shared_ptr<const HeldReply>> Shares::Find(const std::string& key) {
  absl::MutexLock lock(mutex_);
  const auto found = held_.find(key);
  if (found == held_.end()) return Gone();
  found->second.touched_at = Clock::now();
  return found->second.reply;
}

void Shares::NoteSent(const v1::TeamRank& team) {
  absl::MutexLock lock(mutex_);
  const auto found = held_.find(team.key());
  if (found == held_.end()) return;
  found->second.sent_to.insert(team.rank());
  if (found->second.sent_to.size() >= team.size()) held_.erase(found);
}

void Shares::Tick(Time now) {
  absl::MutexLock lock(mutex_);
  absl::erase_if(uploaded_, [&](const auto& entry) {
    return entry.second.uploading.use_count() == 1 && now - entry.second.touched_at > timeout_;
  });
  absl::erase_if(held_, [&](const auto& entry) {
    return now - entry.second.touched_at > timeout_ || !entry.second.reply->source->status().ok();
  });
}

absl::Status Shares::Gone() const {
  return Error(Reason::kSharesGone,
               "the server no longer has the team's tensors, as after a restart or a pause of ",
               timeout_.count(),
               " s: repeat the call on every rank, or raise the server's --idle-timeout");
}

}  // namespace gradwire::server
