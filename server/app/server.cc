#include "server/app/server.h"

#include <system_error>
#include <thread>

#include "common/base/machine.h"
#include "common/base/text.h"
#include "common/codec/codec.h"
#include "common/codec/sum.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// How long the pool keeps an unused buffer. This is longer than most training steps, so that
// training reuses its buffers while an idle server frees them.
constexpr std::chrono::seconds kKeepSpareFor{30};
constexpr std::chrono::milliseconds kReadTokensEvery{500};
constexpr std::chrono::seconds kFinishOverlapWithin{5};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  GW_ASSIGN_OR_RETURN(const AggregatorModule* const module, LoadAggregator());
  std::unique_ptr<StateFolder> state;
  if (!options.state_dir.empty()) {
    GW_ASSIGN_OR_RETURN(state, StateFolder::Lock(options.state_dir));
  }
  std::unique_ptr<Tokens> tokens;
  if (!options.token_file.empty()) {
    GW_ASSIGN_OR_RETURN(tokens, Tokens::Load(options.token_file));
  }
  std::unique_ptr<Server> server;
  try {
    server.reset(new Server(options, *module, std::move(state), std::move(tokens)));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start ", options.threads, " threads (", error.what(),
                     "): lower --threads, or raise the limit on processes or on memory"));
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot use --device ", Printable(options.device), ": ", error.what()));
  }
  const std::string device = server->aggregator_->device();
  const bool fell_back = options.device == "auto" && device == "cpu";
  spdlog::info("Gradwire {} on {}{}", GRADWIRE_RELEASE, device,
               fell_back ? ", because " + module->why_no_gpu() : "");
  spdlog::info("{} threads, {} kernels, a memory limit of {}", options.threads, SimdTarget(),
               FormatBytes(options.memory_limit));
  if (absl::Status status = server->Open(options); !status.ok()) {
    // Stop cleanly, so that the next start knows that the state restored so far is unchanged.
    server->Stop().IgnoreError();
    return status;
  }
  return server;
}

absl::Status Server::Open(const Options& options) {
  if (state_) {
    GW_RETURN_IF_ERROR(checkpointer_->RestoreAll());
    GW_RETURN_IF_ERROR(journal_->RestoreAll(tables_));
  }
  const TlsFiles tls{options.tls_cert, options.tls_key, options.tls_client_ca};
  GW_ASSIGN_OR_RETURN(listener_,
                      Listener::Start(backend_, {options.listen, options.keepalive,
                                                 options.stream_window, tls, options.insecure}));
  if (options.http_listen.empty()) return absl::OkStatus();
  // With --insecure and no authentication, anyone can get the names in /metrics from the gRPC port.
  const bool is_open = options.insecure && !tokens_ && options.tls_client_ca.empty();
  std::function<ServerStatus()> quick_status;
  if (options.public_metrics || is_open || IsLoopback(options.http_listen))
    quick_status = [this] { return QuickStatus(); };
  GW_ASSIGN_OR_RETURN(monitor_,
                      Monitor::Start(options.http_listen, calls_.metrics().registry, quick_status));
  return absl::OkStatus();
}

Server::Server(const Options& options, const AggregatorModule& module,
               std::unique_ptr<StateFolder> state, std::unique_ptr<Tokens> tokens)
    : state_(std::move(state)),
      tokens_(std::move(tokens)),
      memory_(options.memory_limit),
      aggregator_(module.new_aggregator(
          {.device = options.device,
           .streams = options.threads,
           .allocate = [pool = memory_.pool()](size_t size) { return pool.Allocate(size); },
           .sum = WeightedSum,
           .trimmed_mean = TrimmedMean})),
      executor_(options.threads),
      environment_{executor_,
                   memory_,
                   *aggregator_,
                   Moment::Now,
                   {options.checkpoint_interval, options.checkpoint_rounds}},
      models_(executor_, memory_, {options.max_models, options.max_tensors}),
      reducers_(environment_, {options.max_groups, options.max_tensors}),
      journal_(state_ ? NewRocksJournal(state_->path() / "tables") : nullptr),
      checkpointer_(state_ ? std::make_unique<Checkpointer>(
                                 CheckpointFolder(FileSystem::Real(), state_->path(),
                                                  options.keep_checkpoints),
                                 environment_, models_, reducers_)
                           : nullptr),
      tables_(memory_, {options.max_tables, options.table_memory}, Moment::Now, journal_.get()),
      stripes_(2 * options.threads),
      shares_(options.idle_timeout),
      calls_({options.max_streams, options.idle_timeout}),
      backend_{calls_,
               memory_,
               models_,
               reducers_,
               tables_,
               sessions_,
               stripes_,
               shares_,
               checkpointer_.get(),
               tokens_.get(),
               options.lazy_pushes,
               options.max_tensors,
               options.stream_window,
               [this] { return Describe(); }},
      shortages_(memory_.shortage().Subscribe([this] { executor_.Post([this] { MakeRoom(); }); })) {
}

Server::~Server() {
  shortages_.reset();
  checkpointer_.reset();
  executor_.Finish();
}

absl::Status Server::Stop() {
  environment_.stopping = true;
  // Give overlapped rounds, which are applied while their uploads arrive, time to finish. Cutting
  // their uploads off would leave contributions only partly counted.
  const Time patience_ends = Clock::now() + kFinishOverlapWithin;
  while (environment_.overlapping > 0 && Clock::now() < patience_ends) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    Tick();
  }
  monitor_.reset();
  if (listener_) listener_->Stop();
  if (!state_) return absl::OkStatus();
  absl::Status status = checkpointer_->Finish();
  status.Update(WaitFor(journal_->Flush()));
  return status;
}

void Server::Tick() {
  const Time now = Clock::now();
  calls_.Tick(now);
  shares_.Tick(now);
  tables_.Tick();
  memory_.Admit();
  MakeRoom();
  if (checkpointer_) checkpointer_->Tick();
  if (tokens_ && now - tokens_read_at_ >= kReadTokensEvery) {
    tokens_read_at_ = now;
    const bool changed = tokens_->Reload();
    // A client whose token is gone may keep its mappings, and must see nothing new in them.
    if (changed) memory_.regions().Retire(nullptr);
    calls_.CheckAccess();
  }
  // A call that waits for a loan meets its own idle timeout first.
  sessions_.RevokeLoans(now, 2 * calls_.idle_timeout(), memory_.waiting() == Claimant::kWriter);
  memory_.pool().DropSpareSince(now - kKeepSpareFor);
}

void Server::MakeRoom() {
  reducers_.Review();
  if (const Claimant claimant = memory_.waiting(); claimant != Claimant::kNobody) {
    models_.MakeRoom(claimant);
  }
}

ServerStatus Server::Describe() const {
  ServerStatus status{.release = GRADWIRE_RELEASE,
                      .device = aggregator_->device(),
                      .threads = static_cast<uint32_t>(executor_.threads()),
                      .host_memory = ResidentMemory(),
                      .gpu_memory = aggregator_->gpu_memory(),
                      .open_streams = static_cast<uint32_t>(calls_.size())};
  status.host_memory.limit_bytes = memory_.limit();
  status.host_memory.reserved_bytes = memory_.charged();
  status.host_memory.table_limit_bytes = tables_.memory().limit();
  status.host_memory.table_bytes = tables_.memory().used();
  return status;
}

ServerStatus Server::QuickStatus() {
  ServerStatus status = Describe();
  for (const ModelStore::Found& found : models_.List()) {
    std::optional<ModelStatus> model = reducers_.TrainerOf(found.model)->QuickStatus();
    if (!model) continue;
    if (checkpointer_) checkpointer_->Describe(*model);
    status.models.push_back(*std::move(model));
  }
  for (const auto& group : reducers_.groups()) status.groups.push_back(group->QuickStatus());
  for (const auto& table : tables_.List()) status.tables.push_back(table->InfoSinceStart());
  return status;
}

}  // namespace gradwire::server
