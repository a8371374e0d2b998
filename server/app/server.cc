#include "server/app/server.h"

#include "common/base/text.h"
#include "common/codec/codec.h"
#include "server/aggregator/torch_aggregator.h"
#include "server/app/machine.h"
#include "spdlog/spdlog.h"

namespace gradwire::server {
namespace {

// Longer than most steps take, so that training keeps its buffers and an idle server does not.
constexpr std::chrono::seconds kKeepSpareFor{30};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  std::unique_ptr<Server> server;
  try {
    server.reset(new Server(options));
  } catch (const std::exception& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot use --device ", Printable(options.device), ": ", error.what()));
  }
  const std::string device = server->aggregator_->device();
  const bool fell_back = options.device == "auto" && device == "cpu";
  spdlog::info("Gradwire {} on {}{}", GRADWIRE_RELEASE, device,
               fell_back ? ", because " + WhyNoGpu() : "");
  spdlog::info("{} threads, {} kernels, a memory limit of {}", options.threads, SimdTarget(),
               FormatBytes(options.memory_limit));
  GW_ASSIGN_OR_RETURN(server->listener_,
                      Listener::Start(server->backend_, options.listen, options.keepalive));
  return server;
}

Server::Server(const Options& options)
    : memory_(options.memory_limit),
      aggregator_(NewTorchAggregator(
          {.device = options.device,
           .lanes = options.threads,
           .allocate = [pool = memory_.pool()](size_t size) { return pool.Allocate(size); },
           .decode = Decode})),
      executor_(options.threads),
      environment_{executor_, memory_, *aggregator_},
      models_(executor_, memory_, {options.max_models, options.max_tensors}),
      reducers_(environment_, {options.max_groups, options.max_tensors}),
      tables_(memory_, {options.max_tables, options.table_memory}, Moment::Now),
      calls_({options.max_streams, options.idle_timeout}),
      backend_{calls_,
               memory_,
               models_,
               reducers_,
               tables_,
               options.max_tensors,
               [this] { return Describe(); }},
      shortages_(memory_.shortage().Subscribe([this] { executor_.Post([this] { MakeRoom(); }); })) {
}

Server::~Server() {
  if (listener_) listener_->Stop();
  shortages_.reset();
  executor_.Finish();
}

void Server::Tick() {
  const Time now = Clock::now();
  calls_.Tick(now);
  memory_.Admit();
  MakeRoom();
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

}  // namespace gradwire::server
