// Implements `gradwire history`, which shows a model's rounds as a table, CSV, JSON or a plot.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "client/cli/commands.h"
#include "client/cli/plot.h"
#include "client/cli/table.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "nlohmann/json.hpp"

namespace gradwire::cli {
namespace {

using Json = nlohmann::ordered_json;

std::string Timestamp(const RoundRecord& round) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(round.closed_at),
                          absl::UTCTimeZone());
}

Json ToJson(const RoundRecord& round) {
  return {{"number", round.number},
          {"closed_at", Timestamp(round)},
          {"duration", round.duration.count()},
          {"workers", round.workers},
          {"partial_workers", round.partial_workers},
          {"total_weight", round.total_weight},
          {"gradient_norm", round.gradient_norm ? Json(*round.gradient_norm) : Json()},
          {"summed_on_arrival", round.summed_on_arrival},
          {"metrics", round.metrics},
          {"weights", round.weights},
          {"norms", round.norms},
          {"outliers", round.outliers}};
}

// Prints rounds in batches as they arrive, with a column for each metric.
class Printer {
 public:
  explicit Printer(const HistoryOptions& options) : options_(options) {}

  void Print(std::span<const RoundRecord> rounds) {
    if (options_.json) {
      for (const RoundRecord& round : rounds) std::cout << ToJson(round) << '\n';
    } else {
      std::vector<Row> rows;
      if (AddColumns(rounds)) rows.push_back(Header());
      for (const RoundRecord& round : rounds) rows.push_back(RowOf(round));
      if (options_.csv) {
        for (const Row& row : rows) std::cout << FormatCsv(row);
      } else {
        std::cout << table_.Format(rows);
      }
    }
    std::cout.flush();
  }

 private:
  // Adds a column for each new metric in `rounds`, and returns whether a header row must be
  // printed. CSV has only one header, so metrics that appear later are left out with a warning.
  bool AddColumns(std::span<const RoundRecord> rounds) {
    const bool first = !std::exchange(has_header_, true);
    const size_t before = metrics_.size();
    for (const RoundRecord& round : rounds) {
      for (const auto& [name, value] : round.metrics) {
        if (first || !options_.csv) {
          metrics_.insert(name);
        } else if (!metrics_.contains(name) && left_out_.insert(name).second) {
          std::cerr
              << "gradwire: the metric " << Quoted(name)
              << " came after the CSV header and is left out: run this again, or use --json\n";
        }
      }
    }
    return first || metrics_.size() > before;
  }

  Row Header() const {
    Row header = options_.csv
                     ? Row{"number",       "closed_at",     "duration",          "workers",
                           "total_weight", "gradient_norm", "summed_on_arrival", "partial_workers"}
                     : Row{"ROUND", "CLOSED", "SECONDS", "WORKERS", "WEIGHT", "NORM"};
    // In CSV, the "metrics." prefix also keeps a spreadsheet from reading a name as a formula.
    for (const std::string& name : metrics_) {
      header.push_back(options_.csv ? "metrics." + name : Printable(name));
    }
    const Row last = options_.csv ? Row{"weights", "norms", "outliers"} : Row{"OUTLIERS"};
    header.insert(header.end(), last.begin(), last.end());
    return header;
  }

  Row RowOf(const RoundRecord& round) const {
    Row row = {
        absl::StrCat(round.number),
        Timestamp(round),
        options_.csv ? Number(round.duration.count())
                     : absl::StrFormat("%.4f", round.duration.count()),
        options_.csv ? absl::StrJoin(round.workers, " ") : absl::StrCat(round.workers.size()),
        Number(round.total_weight),
        Number(round.gradient_norm)};
    if (options_.csv) {
      row.emplace_back(round.summed_on_arrival ? "true" : "false");
      row.push_back(absl::StrJoin(round.partial_workers, " "));
    }
    for (const std::string& name : metrics_) {
      const auto found = round.metrics.find(name);
      row.push_back(found == round.metrics.end() ? Number(std::nullopt) : Number(found->second));
    }
    if (options_.csv) {
      row.insert(row.end(), {Numbers(round.weights), Numbers(round.norms),
                             absl::StrJoin(round.outliers, " ")});
    } else {
      row.push_back(Outliers(round));
    }
    return row;
  }

  // Returns text such as "b (norm 1e+06, weight 32)".
  std::string Outliers(const RoundRecord& round) const {
    std::vector<std::string> found;
    for (size_t i = 0; i < std::min(round.workers.size(), round.weights.size()); ++i) {
      if (!std::ranges::binary_search(round.outliers, round.workers[i])) continue;
      const auto norm = i < round.norms.size() ? std::optional(round.norms[i]) : std::nullopt;
      found.push_back(absl::StrCat(Printable(round.workers[i]), " (norm ", Number(norm),
                                   ", weight ", Number(round.weights[i]), ")"));
    }
    return found.empty() ? "-" : absl::StrJoin(found, ", ");
  }

  std::string Numbers(std::span<const double> values) const {
    return absl::StrJoin(values, " ",
                         [&](std::string* text, double each) { *text += Number(each); });
  }

  std::string Number(std::optional<double> value) const {
    if (!value) return options_.csv ? "" : "-";
    return absl::StrFormat("%.*g", options_.csv ? 15 : 5, *value);
  }

  const HistoryOptions& options_;
  Table table_;
  bool has_header_ = false;
  std::set<std::string> metrics_;
  std::set<std::string> left_out_;
};

absl::Status PrintPlot(std::span<const RoundRecord> rounds, std::string metric) {
  std::map<std::string, std::vector<Point>> series;
  for (const RoundRecord& round : rounds) {
    Metrics values = round.metrics;
    if (round.gradient_norm) values.try_emplace("gradient_norm", *round.gradient_norm);
    for (const auto& [name, value] : values) {
      if (std::isfinite(value)) series[name].push_back({static_cast<double>(round.number), value});
    }
  }
  if (series.empty())
    return absl::NotFoundError(
        "there is nothing to plot yet: no round has stepped the optimizer. Steps record "
        "metrics, and pushes do not");
  for (const char* usual : {"loss", "reward", "gradient_norm", series.begin()->first.c_str()}) {
    if (metric.empty() && series.contains(usual)) metric = usual;
  }
  if (!series.contains(metric)) {
    const auto name = [](std::string* text, const auto& each) { *text += Quoted(each.first); };
    return absl::NotFoundError(absl::StrCat("no round has the metric ", Quoted(metric),
                                            ": choose from ", absl::StrJoin(series, ", ", name)));
  }
  std::cout << Printable(metric) << '\n' << Plot(series[metric]);
  return absl::OkStatus();
}

}  // namespace

absl::Status PrintHistory(const Client& client, const HistoryOptions& options) {
  GW_ASSIGN_OR_RETURN(const std::vector<RoundRecord> rounds,
                      client.History(options.model, options.after_round));
  if (options.plot) return PrintPlot(rounds, *options.plot);
  if (options.json && !options.follow) {
    Json list = Json::array();
    for (const RoundRecord& round : rounds) list.push_back(ToJson(round));
    std::cout << list << '\n';
    return absl::OkStatus();
  }
  Printer printer(options);
  // With nothing to show yet, the header waits for the first round's metrics.
  if (!rounds.empty() || !options.follow) printer.Print(rounds);
  if (!options.follow) return absl::OkStatus();
  const auto on_round = [&](const RoundRecord& round) {
    printer.Print({&round, 1});
    return true;
  };
  return client.FollowHistory(options.model, on_round,
                              rounds.empty() ? options.after_round : rounds.back().number);
}

}  // namespace gradwire::cli
