// The "queue" and "replay" scenarios of `gradwire bench`. Their clients run in the benchmark's own
// process, with no worker processes.
#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "client/bench/bench.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace gradwire::bench {
namespace {

using Report = nlohmann::ordered_json;

constexpr uint64_t kBatchRows = 256;
constexpr uint64_t kFillBytes = 4 << 20;

std::vector<uint8_t> RandomBytes(uint64_t size) {
  std::vector<uint8_t> bytes(size);
  std::ranges::generate(bytes, std::minstd_rand());
  return bytes;
}

absl::Status Wrong(std::string_view what) {
  return absl::DataLossError(absl::StrCat(what, " came back with different bytes than were put"));
}

// Returns the sorted durations in milliseconds of the calls to `work`, without the warm-up calls.
// `check` runs after each call, and is not timed.
absl::StatusOr<std::vector<double>> TimeCalls(
    const Options& options, const std::function<absl::Status()>& work,
    const std::function<absl::Status()>& check = absl::OkStatus) {
  std::vector<double> times;
  for (uint32_t round = 0; round < options.rounds(); ++round) {
    const double began = Now();
    GW_RETURN_IF_ERROR(work());
    if (round >= kWarmUp) times.push_back(1e3 * (Now() - began));
    GW_RETURN_IF_ERROR(check());
  }
  std::ranges::sort(times);
  return times;
}

// Returns the mean milliseconds per item while a producer and a consumer run concurrently.
absl::StatusOr<double> TimeStream(const Options& options, const Queue& queue,
                                  std::vector<uint8_t> item) {
  constexpr Seconds kPatience{60};
  GW_ASSIGN_OR_RETURN(const Client other, Connect(options.server));
  GW_ASSIGN_OR_RETURN(const Queue input, other.OpenQueue(options.name));
  const double began = Now();
  std::future<absl::Status> producer = std::async(std::launch::async, [&] {
    for (uint32_t step = 0; step < options.steps; ++step) {
      item.back() = static_cast<uint8_t>(step);
      GW_RETURN_IF_ERROR(
          input.Put({{View("item", {item.size()}, item)}}, {.wait = kPatience}).status());
    }
    return absl::OkStatus();
  });
  const absl::Cleanup stop = [&] { other.Close(); };
  for (uint32_t step = 0; step < options.steps;) {
    GW_ASSIGN_OR_RETURN(Loan loan, queue.Drain({.wait = kPatience}));
    if (loan.items().empty()) {
      GW_RETURN_IF_ERROR(producer.get());
      return Wrong("the number of items");
    }
    for (const Item& lent : loan.items()) {
      if (lent.tensors.at(0).values<uint8_t>().back() != static_cast<uint8_t>(step++))
        return Wrong("an item");
    }
    GW_RETURN_IF_ERROR(loan.Ack());
  }
  return 1e3 * (Now() - began) / options.steps;
}

absl::StatusOr<Report> MeasureQueue(const Options& options, const Client& client) {
  GW_ASSIGN_OR_RETURN(const Queue queue,
                      client.OpenQueue(options.name, {.capacity = 2, .durable = options.durable}));
  std::vector<uint8_t> item = RandomBytes(options.item_bytes);
  std::vector<Tensor> received;
  const auto pass = [&]() -> absl::Status {
    GW_RETURN_IF_ERROR(queue.Put({{View("item", {item.size()}, item)}}).status());
    GW_ASSIGN_OR_RETURN(Loan loan, queue.Drain());
    for (const Item& lent : loan.items()) received = lent.tensors;
    return loan.Ack();
  };
  const auto check = [&] {
    const bool same =
        received.size() == 1 && std::ranges::equal(received[0].values<uint8_t>(), item);
    received.clear();
    ++item.back();
    return same ? absl::OkStatus() : Wrong("an item");
  };
  GW_ASSIGN_OR_RETURN(const std::vector<double> times, TimeCalls(options, pass, check));
  GW_ASSIGN_OR_RETURN(const double ms, TimeStream(options, queue, item));
  return Report{{"scenario", "queue"},
                {"item_bytes", options.item_bytes},
                {"steps", options.steps},
                {"ms", ms},
                {"gb_per_s", static_cast<double>(options.item_bytes) / ms / 1e6},
                {"alone_ms", Quantile(times, 0.5)},
                {"alone_p99_ms", Quantile(times, 0.99)}};
}

// Puts rows with random priorities into a replay. Each row starts with its sequence number, so that
// Check can verify a sampled batch.
class RowMaker {
 public:
  RowMaker(Replay replay, uint64_t width)
      : replay_(std::move(replay)), width_(width), bytes_(RandomBytes(most() * width)) {}

  // The most rows that one Put may add.
  uint64_t most() const { return std::clamp<uint64_t>(kFillBytes / width_, kBatchRows, 65536); }

  absl::Status Put(uint64_t rows) {
    std::vector<double> priorities(rows);
    for (uint64_t row = 0; row < rows; ++row, ++made_) {
      std::memcpy(&bytes_[row * width_], &made_, sizeof made_);
      priorities[row] = std::uniform_real_distribution(0.01, 1.0)(random_);
    }
    const TensorView column = View("row", {rows, width_}, std::span(bytes_).first(rows * width_));
    GW_ASSIGN_OR_RETURN(const PutResult result, replay_.Put({&column, 1}, priorities));
    first_id_ = result.first_id + rows - made_;
    return absl::OkStatus();
  }

  absl::Status Check(const Batch& batch) const {
    for (size_t row = 0; row < kBatchRows; ++row) {
      const uint64_t number = batch.ids.at(row) - first_id_;
      if (std::memcmp(&batch.tensors.at(0).bytes[row * width_], &number, sizeof number) != 0) {
        return Wrong("a row");
      }
    }
    return absl::OkStatus();
  }

 private:
  const Replay replay_;
  const uint64_t width_;
  std::vector<uint8_t> bytes_;
  std::minstd_rand random_;
  uint64_t made_ = 0;
  uint64_t first_id_ = 0;
};

absl::StatusOr<Report> MeasureReplay(const Options& options, const Client& client) {
  GW_ASSIGN_OR_RETURN(const ServerStatus idle, client.GetStatus());
  GW_ASSIGN_OR_RETURN(
      const Replay replay,
      client.OpenReplay(options.name,
                        {.capacity = options.rows, .alpha = 0.6, .durable = options.durable}));
  RowMaker rows(replay, options.row_bytes);
  for (uint64_t filled = 0; filled < options.rows; filled += rows.most()) {
    GW_RETURN_IF_ERROR(rows.Put(rows.most()));
  }
  GW_ASSIGN_OR_RETURN(const ServerStatus full, client.GetStatus());
  GW_ASSIGN_OR_RETURN(const std::vector<double> puts,
                      TimeCalls(options, [&] { return rows.Put(kBatchRows); }));
  Batch batch;
  const auto sample = [&]() -> absl::Status {
    GW_ASSIGN_OR_RETURN(batch, replay.Sample(kBatchRows, {.beta = 0.4}));
    return absl::OkStatus();
  };
  GW_ASSIGN_OR_RETURN(const std::vector<double> samples,
                      TimeCalls(options, sample, [&] { return rows.Check(batch); }));
  const double added = static_cast<double>(full.host_memory.resident_bytes) -
                       static_cast<double>(idle.host_memory.resident_bytes);
  return Report{{"scenario", "replay"},
                {"rows", options.rows},
                {"row_bytes", options.row_bytes},
                {"steps", options.steps},
                {"ms", Quantile(samples, 0.5)},
                {"p99_ms", Quantile(samples, 0.99)},
                {"sampled_rows_per_s", 1e3 * kBatchRows / Quantile(samples, 0.5)},
                {"put_rows_per_s", 1e3 * kBatchRows / Quantile(puts, 0.5)},
                {"overhead_bytes_per_row", added / static_cast<double>(options.rows) -
                                               static_cast<double>(options.row_bytes)}};
}

}  // namespace

absl::StatusOr<Report> MeasureTable(const Options& options, const Client& client) {
  const absl::Cleanup tidy = [&] { client.DeleteTable(options.name).IgnoreError(); };
  return options.scenario == "queue" ? MeasureQueue(options, client)
                                     : MeasureReplay(options, client);
}

std::string FormatTableReport(const Report& report) {
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  if (report["scenario"] == "queue") {
    return absl::StrFormat(
        "queue: %.0f items of %s, each put, drained and acknowledged\n"
        "in a stream  %.3f ms an item, %.2f GB/s\n"
        "one alone    median %.3f ms, p99 %.3f ms\n",
        number("steps"), FormatBytes(report["item_bytes"]), number("ms"), number("gb_per_s"),
        number("alone_ms"), number("alone_p99_ms"));
  }
  return absl::StrFormat(
      "replay: %.0f prioritized rows of %s, %.0f batches of %d\n"
      "sample       median %.3f ms, p99 %.3f ms: %.0f rows a second\n"
      "put          %.0f rows a second\n"
      "memory       %.1f B a row beyond its bytes, with the server's buffers\n",
      number("rows"), FormatBytes(report["row_bytes"]), number("steps"), kBatchRows, number("ms"),
      number("p99_ms"), number("sampled_rows_per_s"), number("put_rows_per_s"),
      number("overhead_bytes_per_row"));
}

}  // namespace gradwire::bench
