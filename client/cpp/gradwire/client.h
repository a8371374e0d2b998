// The main header of the Gradwire C++ client. Call Connect() to get a Client, which pushes and
// pulls models, trains them, all-reduces tensors, and opens queues and replays. Use
// gradwire/torch.h for torch::Tensor and torch::nn::Module. docs/cpp.md is the guide.
//
// A model is a named set of tensors on the server, and a version is one immutable state of it. A
// round is the set of workers' contributions that the server combines into one result. Shards are
// several servers that share a model, each holding a part of every tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradwire/activity.h"
#include "gradwire/error.h"
#include "gradwire/local_steps.h"
#include "gradwire/membership.h"
#include "gradwire/model.h"
#include "gradwire/optimizer.h"
#include "gradwire/queue.h"
#include "gradwire/replay.h"
#include "gradwire/rows.h"
#include "gradwire/server_status.h"
#include "gradwire/subscription.h"
#include "gradwire/team.h"
#include "gradwire/tensor.h"
#include "gradwire/training.h"
#include "gradwire/worker_optimizer.h"

namespace gradwire {

// TLS settings. `ca`, `cert` and `key` are the paths of PEM files.
struct Tls {
  // The certificate authorities that verify the server. If empty, the system's are used.
  std::string ca;
  // The client's certificate and private key, for a server that requires them. Set both or neither.
  std::string cert;
  std::string key;
  // The name in the server's certificate, if that is not the address's host.
  std::string server_name;
};

// Called during a transfer with the number of bytes moved so far and the total.
using Progress = std::function<void(uint64_t done, uint64_t total)>;
// Chooses where Client::PullTo writes. It is called with a version's specs (the tensors' names,
// types and shapes) before any bytes are written, and returns a view for each tensor.
using Placement = std::function<absl::StatusOr<std::vector<MutableTensorView>>(
    const ModelInfo&, std::span<const TensorSpec>)>;

// Options for Connect.
struct ClientOptions {
  // The name that identifies this client to the server. A round's contributions are summed in the
  // order of their workers' names, so fixed names give bit-for-bit repeatable results. If empty,
  // the name is derived from the rank and the job under torchrun, SLURM or an indexed Kubernetes
  // job, and otherwise from the host name, the process id and a random suffix. A token that is
  // limited to a worker's name gives the client that name.
  std::string worker;
  // How long Connect waits for the server.
  Seconds connect_timeout{30};
  // How long a call keeps retrying after the server becomes unreachable.
  Seconds retry_timeout{60};
  // The interval between pings. The server's host has that long to acknowledge one, and the server
  // six times as long to answer.
  Seconds keepalive{10};
  // The flow-control window: how many bytes may be in flight to this client in one call. Set it to
  // 1.5 times the link's bandwidth-delay product. The default fills 1 Gbit/s at a round trip of 40
  // ms. The value is clamped to between 2 MiB and 1 GiB.
  uint64_t stream_window = uint64_t{8} << 20;
  // If true, Connect tells glibc to keep some freed memory for reuse, which speeds up large
  // transfers. The setting affects the whole process.
  bool keep_freed_memory = true;
  // The access token. If this and `token_file` are empty, $GRADWIRE_TOKEN is used.
  std::string token;
  // If unset, the paths come from $GRADWIRE_TLS_CA, $GRADWIRE_CLIENT_CERT and $GRADWIRE_CLIENT_KEY.
  // If none of those is set either, TLS is off. The files are reloaded whenever they change.
  std::optional<Tls> tls;
  // A file that holds the token, as an alternative to `token`. It is read again when the server
  // rejects the token. If empty, and no token is given either, $GRADWIRE_CLIENT_TOKEN_FILE is used.
  std::string token_file;
  // If true, and the server is on this host, large tensors move through shared memory instead of
  // the connection. Setting $GRADWIRE_SHARED_MEMORY to 0 also turns that off.
  bool shared_memory = true;
};

// Options for Client::Push and Client::PushOrLoad.
struct PushOptions {
  // If set, the push is a compare-and-swap: it is accepted only if this is the current version.
  // Version number 0 means that the model must not exist yet.
  std::optional<Version> expected;
  Metadata metadata;
  // If true, the tensors sent are added or replaced, and the model's other tensors are kept.
  bool partial = false;
  // How many versions remain available to pull. 0 leaves the setting unchanged, which for a new
  // model is 1.
  uint32_t keep_versions = 0;
  Encoding compression = Encoding::kNone;
  Progress progress;
  // If true, only the elements that differ from this client's last such push are sent. The client
  // keeps a copy of the tensors for that. It is exact, and cannot be combined with `compression`.
  bool delta = false;
};

// Options for Client::Pull, Client::PullInto, Client::PullTo and Client::PullEach.
struct PullOptions {
  // The version to pull. If unset, the newest is pulled.
  std::optional<Version> version;
  // The version that the caller already holds. If it is still the newest, the pull returns nullopt.
  // Otherwise PullInto and PullTo download only what differs from it, unless `compression` is set.
  // A checksum finds any tensor that does not hold this version, which is then pulled whole.
  std::optional<Version> have;
  // How long to wait for the model to exist, or to differ from `have`.
  Seconds wait{};
  // The tensors to pull. If empty, all are pulled.
  std::vector<std::string> names;
  Encoding compression = Encoding::kNone;
  Progress progress;
};

// Options for Client::AllReduce.
struct AllReduceOptions {
  // When a round closes, and whether it sums or averages. All its callers must give the same
  // policy.
  RoundPolicy round;
  // If set, the call is combined only with calls that have the same tag. If empty, the client
  // numbers its calls to the group as steps, and calls with the same step number are combined.
  std::string tag;
  // This caller's weight in the mean or sum, such as its number of examples.
  double weight = 1;
  Metrics metrics;
  // The encoding of the upload, and also of the reply unless `reply_encoding` is set.
  Encoding compression = Encoding::kNone;
  std::optional<Encoding> reply_encoding;
  // If true, the rounding error that INT8 compression leaves in a tensor is added to the next
  // tensor of the same name in this group. Turn it on when the calls form a series, as gradients
  // do. kTopK always uses error feedback.
  bool error_feedback = false;
};

// Options for Client::Rollback. With neither set, it goes to the newest checkpoint that is a
// KeptCheckpoint::candidate.
struct RollbackOptions {
  // Go to the newest checkpoint that has at most this many steps, and has not been undone.
  std::optional<uint64_t> steps;
  // Go to the checkpoint of this version number, even if it has been undone.
  std::optional<uint64_t> version;
};

// The description of one version of a model, with tensors that belong to that version.
struct Snapshot {
  ModelInfo model;
  std::vector<Tensor> tensors;
};

// The outcome of an all-reduce, with the combined tensors.
struct Reduced : AllReduceResult {
  std::vector<Tensor> tensors;
};

// Returns the tensor with the given name, or null if there is none.
const Tensor* Find(std::span<const Tensor> tensors, std::string_view name);

// One worker's connection to a server, or to a list of shards. Copies of a Client share the
// connection. Thread-safe.
//
// All calls block. If the connection is lost, a call reconnects and sends its request again, and
// the server never applies that request twice. Tensors passed to a call need to stay valid only
// until it returns.
class Client {
 public:
  // Returns the name that identifies this client to the server.
  const std::string& worker() const;

  // Publishes `tensors` as a new version of `model`, creating the model if necessary. A mismatch
  // with `options.expected` is not an error: the result's `accepted` is then false.
  absl::StatusOr<PushResult> Push(std::string_view model, std::span<const TensorView> tensors,
                                  const PushOptions& options = {}) const;
  // Like Push, but if the push is not accepted, loads the newest version into `tensors`. The result
  // then describes the version that was loaded.
  absl::StatusOr<PushResult> PushOrLoad(std::string_view model,
                                        std::span<const MutableTensorView> tensors,
                                        const PushOptions& options) const;

  // Downloads a version into new memory. Returns nullopt if `options.have` is still the newest.
  absl::StatusOr<std::optional<Snapshot>> Pull(std::string_view model,
                                               const PullOptions& options = {}) const;
  // Like Pull, but writes into the caller's `tensors`. Names, types and shapes are checked before
  // any tensor is changed.
  absl::StatusOr<std::optional<ModelInfo>> PullInto(std::string_view model,
                                                    std::span<const MutableTensorView> tensors,
                                                    const PullOptions& options = {}) const;

  // Like PullInto, for a caller that does not know the model's tensors in advance: `place` supplies
  // the memory. If the pull is retried, `place` is called again.
  absl::StatusOr<std::optional<ModelInfo>> PullTo(std::string_view model, const Placement& place,
                                                  const PullOptions& options = {}) const;

  // Like Pull, but passes each whole tensor to `on_tensor` as it arrives, and keeps only those that
  // are still arriving. An alias follows the tensor whose bytes it shares. An error from
  // `on_tensor` ends the pull. A retry goes on with the same version, and fails if that is no
  // longer kept.
  absl::StatusOr<std::optional<ModelInfo>> PullEach(
      std::string_view model, const std::function<absl::Status(const Tensor&)>& on_tensor,
      const PullOptions& options = {}) const;

  // Loads `model` into `tensors` if it exists, and starts to fetch its later versions in the
  // background. The memory of `tensors` must stay valid for as long as the Subscription lives.
  absl::StatusOr<Subscription> Subscribe(std::string_view model,
                                         std::span<const MutableTensorView> tensors) const;

  // Calls `on_version` with the current version and then with newer ones, until it returns false. A
  // slow callback may skip versions.
  absl::Status Watch(std::string_view model,
                     const std::function<bool(const ModelInfo&)>& on_version) const;
  absl::StatusOr<std::vector<ModelInfo>> ListModels() const;
  absl::Status DeleteModel(std::string_view model) const;

  // Starts training `model`. Joins it as a member, creates it from `weights` or, if it exists,
  // loads it into `weights`, and configures its optimizer on the server. The memory that `weights`
  // point to must stay valid for as long as the returned Optimizer lives.
  absl::StatusOr<Optimizer> NewOptimizer(std::string_view model,
                                         std::vector<MutableTensorView> weights,
                                         const OptimizerOptions& options) const;
  // The same for an optimizer that each worker runs for itself. Name it in
  // `options.training.worker_optimizer`, and leave `options.training.groups` empty.
  absl::StatusOr<WorkerOptimizer> NewWorkerOptimizer(std::string_view model,
                                                     std::vector<MutableTensorView> weights,
                                                     WorkerAlgorithm algorithm,
                                                     const OptimizerOptions& options) const;
  // The same for training in which each worker takes steps of its own, and syncs now and then. The
  // parameters must be float32, float64 or complex.
  absl::StatusOr<LocalSteps> NewLocalSteps(std::string_view model,
                                           std::vector<MutableTensorView> weights,
                                           const LocalStepsOptions& options) const;
  // Makes this process one rank of a team, which is one worker. All the ranks must call it.
  absl::StatusOr<Team> NewTeam(TeamOptions options) const;
  // Gives an existing model an optimizer and a round policy, and returns the settings in force. If
  // the model is already configured, its settings change only if `replace` is true.
  absl::StatusOr<ConfigureResult> Configure(std::string_view model, const Training& training,
                                            bool replace = false) const;

  // Downloads the server's optimizer state. Each tensor's name is torch.optim's key, a slash and
  // the parameter's name, such as "exp_avg/fc.weight". reduce.proto has the details.
  absl::StatusOr<Snapshot> GetOptimizerState(std::string_view model) const;
  // Replaces the server's optimizer state. If `expected` is not the model's current version, the
  // state is left unchanged and the result's `accepted` is false.
  absl::StatusOr<PushResult> SetOptimizerState(std::string_view model,
                                               std::span<const TensorView> state,
                                               const Version& expected) const;

  // Returns the weighted mean, or sum, of the tensors that the workers in `group` send to the same
  // round. A tensor that a caller leaves out counts as zero. One that every caller sends as rows
  // (see gradwire/rows.h) comes back as rows, after the dense tensors.
  //
  // After an untagged call times out or loses the server, a call with the same values repeats that
  // step, and a call with different values moves on to the next step.
  //
  // An elastic all-reduce (`options.round.size` is 0) waits for the group's current members. Unless
  // the caller holds a Membership from JoinGroup, it makes this client a member until it is closed.
  absl::StatusOr<Reduced> AllReduce(std::string_view group, std::span<const TensorView> tensors,
                                    const AllReduceOptions& options) const;

  // These make this worker a member of a model or of an all-reduce group, for as long as the
  // returned Membership lives.
  absl::StatusOr<Membership> JoinModel(std::string_view model) const;
  absl::StatusOr<Membership> JoinGroup(std::string_view group) const;

  // Returns the records of the model's rounds whose numbers are greater than `after_round`.
  absl::StatusOr<std::vector<RoundRecord>> History(std::string_view model,
                                                   uint64_t after_round = 0) const;
  // Calls `on_round` for each past round after `after_round`, and then for each new round as it
  // closes, until it returns false.
  absl::Status FollowHistory(std::string_view model,
                             const std::function<bool(const RoundRecord&)>& on_round,
                             uint64_t after_round = 0) const;

  // These open a table (a queue or a replay), creating it if it does not exist. An existing table
  // must have the same settings. With default options, they only open an existing table.
  absl::StatusOr<Queue> OpenQueue(std::string_view name, const QueueOptions& options = {}) const;
  absl::StatusOr<Replay> OpenReplay(std::string_view name, const ReplayOptions& options = {}) const;
  absl::StatusOr<std::vector<TableInfo>> ListTables() const;
  absl::Status DeleteTable(std::string_view name) const;

  // Returns the server's memory use and the state of its models, groups and tables.
  absl::StatusOr<ServerStatus> GetStatus() const;
  // These return what the workers of a model or a group have done lately: the events whose sequence
  // numbers are greater than `after_event`, a model's readers, and a group's rounds after
  // `after_round`. With shards, they ask the first.
  absl::StatusOr<Activity> ModelActivity(std::string_view model, uint64_t after_event = 0) const;
  absl::StatusOr<Activity> GroupActivity(std::string_view group, uint64_t after_event = 0,
                                         uint64_t after_round = 0) const;
  // Makes the server save a checkpoint of `model` immediately, on the server's own disk.
  absl::StatusOr<SavedModel> Checkpoint(std::string_view model) const;
  // Lists the checkpoints that the server keeps, oldest first. With shards, it lists those that all
  // of them keep.
  absl::StatusOr<std::vector<KeptCheckpoint>> ListCheckpoints(std::string_view model) const;
  // Takes a model back to one of those, with its optimizer state, step count and schedule. Running
  // workers go on from there. docs/recovery.md has the details.
  absl::StatusOr<RolledBack> Rollback(std::string_view model,
                                      const RollbackOptions& options = {}) const;
  // Removes a worker from a model and refuses its name from then on, or with `undo` lets it in
  // again. Returns whether the worker was a member.
  absl::StatusOr<bool> Evict(std::string_view model, std::string_view worker,
                             bool undo = false) const;

  // Cancels all calls on this connection. Blocked calls and all later calls fail with CANCELLED.
  void Close() const;

 private:
  friend absl::StatusOr<Client> Connect(const std::vector<std::string>& shards,
                                        const ClientOptions& options);

  explicit Client(std::shared_ptr<internal::Shards> shards) : shards_(std::move(shards)) {}

  // `on_refresh` is called on another thread with each JoinResponse.refresh_from.
  absl::StatusOr<Membership> JoinModel(std::string_view model,
                                       const std::function<void(uint64_t)>& on_refresh) const;
  // Makes sure that this client is a member of `group`, as an elastic all-reduce requires.
  absl::Status EnsureGroupMembership(std::string_view group) const;

  std::shared_ptr<internal::Shards> shards_;
};

// Connects to the address in $GRADWIRE_SERVER, or to 127.0.0.1:50051 if that is not set.
absl::StatusOr<Client> Connect(const ClientOptions& options = {});
// Connects to `address`, which is HOST:PORT or a comma-separated list of shards' addresses.
absl::StatusOr<Client> Connect(std::string_view address, const ClientOptions& options = {});
// Connects to shards. Every client of a model must list the same shards in the same order.
absl::StatusOr<Client> Connect(const std::vector<std::string>& shards,
                               const ClientOptions& options = {});
// Without this overload, a braced list of two addresses would also match the (begin, end)
// constructor of std::string_view.
inline absl::StatusOr<Client> Connect(std::initializer_list<std::string> shards,
                                      const ClientOptions& options = {}) {
  return Connect(std::vector(shards), options);
}

}  // namespace gradwire
