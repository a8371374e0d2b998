// The gradwire-demo program. It trains a digit classifier with a server and several worker
// processes, trains it again in a single process, and compares the two results.
#include <ATen/Parallel.h>
#include <unistd.h>

#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "client/process/process.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/flags/flags.h"
#include "examples/digits/task.h"
#include "gradwire/torch.h"
#include "indicators/progress_bar.hpp"

namespace digits {
namespace {

using gradwire::Client;
using gradwire::Process;

// With --dashboard, workers sleep this long at each step, as if the model were larger.
constexpr std::chrono::milliseconds kPause{30};
constexpr std::chrono::milliseconds kLastWorkersPause{90};

struct Options {
  int workers = 4;
  int epochs = 30;
  std::string compression = "none";
  std::string device = "auto";
  bool dashboard = false;
  // Hidden flags, which the demo sets when it runs itself as a worker process.
  std::string server;
  int rank = -1;
};

// One worker process. This is the code that a user of Gradwire writes: an ordinary training loop,
// in which the server steps the optimizer.
absl::Status Work(const Options& options, const Data& data) {
  torch::nn::Sequential model = NewModel();
  torch::optim::SGD sgd = NewOptimizer(model);
  GW_ASSIGN_OR_RETURN(
      const Client client,
      gradwire::Connect(options.server, {.worker = absl::StrCat("worker-", options.rank)}));
  GW_ASSIGN_OR_RETURN(gradwire::TorchOptimizer optimizer,
                      gradwire::TorchOptimizer::Create(
                          client, "digits", *model, sgd,
                          {.training = {.round = {.size = static_cast<uint32_t>(options.workers)}},
                           .compression = gradwire::EncodingsByName().at(options.compression)}));
  for (int epoch = 0; epoch < options.epochs; ++epoch) {
    for (const Examples& batch : BatchesOf(data.training, epoch)) {
      const Examples share = batch.Take(torch::arange(options.rank, batch.size(), options.workers));
      const double loss = Backward(model, share);
      if (options.dashboard)
        std::this_thread::sleep_for(options.rank + 1 == options.workers ? kLastWorkersPause
                                                                        : kPause);
      GW_RETURN_IF_ERROR(
          optimizer.Step({.weight = static_cast<double>(share.size()), .metrics = {{"loss", loss}}})
              .status());
    }
    std::cout << "epoch done\n" << std::flush;
  }
  return absl::OkStatus();
}

absl::Status ShowProgress(const Options& options, const Client& client,
                          std::span<Process> workers) {
  namespace option = indicators::option;
  indicators::ProgressBar bar{option::BarWidth{30}, option::MaxProgress{options.epochs}};
  uint64_t seen = 0;
  for (int epoch = 1; epoch <= options.epochs; ++epoch) {
    GW_RETURN_IF_ERROR(Process::ReadLines(workers).status());
    GW_ASSIGN_OR_RETURN(const auto rounds, client.History("digits", seen));
    if (!rounds.empty()) {
      seen = rounds.back().number;
      bar.set_option(option::PostfixText{absl::StrFormat(
          "epoch %d/%d, loss %.4f", epoch, options.epochs, rounds.back().metrics.at("loss"))});
    }
    // If the output is not a terminal, print only the finished bar.
    if (isatty(STDOUT_FILENO) != 0 || epoch == options.epochs) bar.set_progress(epoch);
  }
  return absl::OkStatus();
}

absl::StatusOr<Process> StartDashboard(const gradwire::LocalServer& server) {
  GW_ASSIGN_OR_RETURN(Process dashboard,
                      Process::Start({gradwire::OwnExecutable().parent_path() / "gradwire",
                                      "dashboard", "--port=0", "--server=" + server.address}));
  GW_ASSIGN_OR_RETURN(const auto lines, Process::ReadLines({&dashboard, 1}));
  std::cout << "Open the " << lines[0]
            << "\nThe workers pause at each step, and the last one longest, so that there is time "
               "to watch.\n";
  return dashboard;
}

absl::StatusOr<torch::nn::Sequential> TrainWithServer(const Options& options,
                                                      const gradwire::LocalServer& server) {
  GW_ASSIGN_OR_RETURN(const Client client, gradwire::Connect(server.address));
  GW_ASSIGN_OR_RETURN(const gradwire::ServerStatus status, client.GetStatus());
  std::cout << "Training on handwritten digits with " << options.workers
            << " worker processes and gradwire-server on " << status.device << " at "
            << server.address << '\n'
            << std::flush;
  std::vector<Process> workers;
  for (int rank = 0; rank < options.workers; ++rank) {
    GW_ASSIGN_OR_RETURN(
        Process worker,
        Process::Start({gradwire::OwnExecutable(), absl::StrCat("--rank=", rank),
                        absl::StrCat("--workers=", options.workers),
                        absl::StrCat("--epochs=", options.epochs),
                        absl::StrCat("--dashboard=", options.dashboard),
                        "--compression=" + options.compression, "--server=" + server.address}));
    workers.push_back(std::move(worker));
  }
  GW_RETURN_IF_ERROR(ShowProgress(options, client, workers));
  torch::nn::Sequential model = NewModel();
  GW_RETURN_IF_ERROR(gradwire::PullInto(client, "digits", gradwire::StateOf(*model)).status());
  return model;
}

torch::nn::Sequential TrainAlone(const Options& options, const Data& data) {
  torch::nn::Sequential model = NewModel();
  torch::optim::SGD sgd = NewOptimizer(model);
  for (int epoch = 0; epoch < options.epochs; ++epoch) {
    for (const Examples& batch : BatchesOf(data.training, epoch)) {
      Backward(model, batch);
      sgd.step();
    }
  }
  return model;
}

absl::Status Compare(const Options& options, const Data& data,
                     const gradwire::LocalServer& server) {
  GW_ASSIGN_OR_RETURN(torch::nn::Sequential together, TrainWithServer(options, server));
  torch::nn::Sequential alone = TrainAlone(options, data);
  double difference = 0;
  for (const auto& item : together->named_parameters()) {
    const torch::Tensor other = alone->named_parameters()[item.key()];
    difference = std::max(difference, (item.value() - other).abs().max().item<double>());
  }
  const auto accuracy = [&](torch::nn::Sequential& model) {
    const int64_t correct = CountCorrect(model, data.held_out);
    return absl::StrFormat(
        "%.1f%% (%d of %d)",
        100.0 * static_cast<double>(correct) / static_cast<double>(data.held_out.size()), correct,
        data.held_out.size());
  };
  std::cout << "held-out accuracy:                    " << accuracy(together) << '\n'
            << "one process on the joined batches:    " << accuracy(alone) << '\n'
            << "largest difference in any weight:     " << absl::StrFormat("%.1e", difference)
            << '\n';
  return absl::OkStatus();
}

absl::Status Run(const Options& options, const Data& data) {
  GW_ASSIGN_OR_RETURN(const auto server,
                      gradwire::LocalServer::Start({"--device=" + options.device}));
  if (!options.dashboard) return Compare(options, data, server);
  GW_ASSIGN_OR_RETURN(const Process dashboard, StartDashboard(server));
  GW_RETURN_IF_ERROR(Compare(options, data, server));
  std::cout << "The dashboard stays up until you press Ctrl-C.\n" << std::flush;
  pause();
  return absl::OkStatus();
}

}  // namespace
}  // namespace digits

int main(int argc, char** argv) try {
  digits::Options options;
  CLI::App app("Trains a digit classifier with a server and worker processes.", "gradwire-demo");
  app.option_defaults()->always_capture_default();
  app.add_option("--workers", options.workers, "The number of worker processes")
      ->check(CLI::Range(1, 64));
  app.add_option("--epochs", options.epochs, "The number of passes over the data")
      ->check(CLI::Range(1, 10000));
  app.add_option("--compression", options.compression, "The compression for gradients and weights")
      ->transform(CLI::IsMember(gradwire::EncodingsByName(), CLI::ignore_case));
  app.add_option("--device", options.device, "The server's device: auto, cpu, cuda or cuda:N");
  app.add_flag("--dashboard", options.dashboard, "Train slowly, and serve a live page of the run");
  app.add_option("--server", options.server)->group("");
  app.add_option("--rank", options.rank)->group("");
  gradwire::InstallValueParsers(app);
  CLI11_PARSE(app, argc, argv);

  at::set_num_threads(1);
  const digits::Data data = digits::LoadData();
  const absl::Status status =
      options.rank < 0 ? digits::Run(options, data) : digits::Work(options, data);
  if (!status.ok()) std::cerr << "gradwire-demo: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "gradwire-demo: " << error.what() << '\n';
  return 1;
}
