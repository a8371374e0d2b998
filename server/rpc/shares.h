// Keeps a team's bundles between its ranks' calls and its leader's. A team is several processes
// that act as one worker, and a share is one rank's part of a bundle. transport.proto has the
// calls.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/v1/tensor.pb.h"
#include "server/rpc/joined_shares.h"
#include "server/runtime/moment.h"

namespace gradwire::server {

absl::Status CheckTeam(const v1::TeamRank& team);

// A reply whose tensors the ranks have yet to fetch.
struct HeldReply {
  struct Tensor {
    TensorSpec spec;
    Buffer values;
    bool exact = false;
  };

  std::vector<Tensor> tensors;
  // The bundle that the values belong to.
  std::shared_ptr<SharedBundle> source;
  v1::Encoding encoding = v1::ENCODING_UNSPECIFIED;
  // The budget's charge for `tensors`.
  MemoryBudget::Pin charge;
};

// The uploaded shares and the held replies of all teams, by their secret keys. Thread-safe.
class Shares {
 public:
  // What nobody has touched for `timeout` is dropped.
  explicit Shares(Seconds timeout) : timeout_(timeout) {}

  // Keeps the other ranks' shares while the result lives. Hold it during the upload of a share.
  std::shared_ptr<void> BeginPut(const std::string& key);
  absl::Status Put(const v1::TeamRank& team, bool sharded, Share share);
  // Removes and joins the shares. Fails with SHARES_GONE unless every rank's is there.
  absl::StatusOr<JoinedShares> Take(std::string_view key);

  void Hold(std::string_view key, HeldReply reply);
  absl::StatusOr<std::shared_ptr<const HeldReply>> Find(const std::string& key);
  // Drops the reply once every rank has its share.
  void NoteSent(const v1::TeamRank& team);

  // Drops what has expired, and the replies that have been withdrawn.
  void Tick(Time now);

 private:
  struct Uploaded {
    std::map<uint32_t, Share> by_rank;
    uint32_t size = 0;
    bool sharded = false;
    std::shared_ptr<void> uploading = std::make_shared<int>();
    Time touched_at = Clock::now();
  };
  struct Held {
    std::shared_ptr<const HeldReply> reply;
    std::set<uint32_t> sent_to;
    Time touched_at = Clock::now();
  };

  absl::Status Gone() const;

  const Seconds timeout_;
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Uploaded> uploaded_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, Held> held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
