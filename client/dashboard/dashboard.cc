#include "client/dashboard/dashboard.h"

#include <algorithm>
#include <deque>
#include <iostream>

#include "absl/strings/str_split.h"
#include "client/dashboard/detail.h"
#include "client/dashboard/http_server.h"
#include "client/dashboard/overview.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/base/user_input.h"

namespace gradwire::dashboard {
namespace {

absl::StatusOr<std::vector<std::string>> AddressesIn(std::string_view servers) {
  std::vector<std::string> addresses;
  for (const std::string_view each : absl::StrSplit(servers, ',', absl::SkipWhitespace())) {
    const std::string address = Trimmed(each);
    if (std::ranges::count(addresses, address) > 0) {
      return Error(Reason::kInvalidRequest, Quoted(address),
                   " is listed twice: give each shard its own server");
    }
    addresses.push_back(address);
  }
  if (!addresses.empty() && addresses.size() <= kMaxShards) return addresses;
  return Error(Reason::kInvalidRequest, "--server has ", addresses.size(),
               " addresses: give one server's HOST:PORT, or those of up to ", kMaxShards,
               " shards");
}

// Fails for a mistake that waiting cannot mend, such as a malformed address or a wrong token.
absl::Status CheckFirstAnswers(std::deque<Source>& sources) {
  for (Source& source : sources) source.Ask();
  for (Source& source : sources) {
    absl::Status status = source.AwaitOutcome();
    if (absl::IsUnavailable(status)) {
      std::cerr << "gradwire: " << status.message() << ". The page waits for it.\n";
    } else if (!status.ok()) {
      return status;
    }
  }
  return absl::OkStatus();
}

std::string AnswerPoll(std::deque<Source>& sources, const Query& query) {
  for (Source& source : sources) source.Ask();
  std::vector<Reading> readings;
  readings.reserve(sources.size());
  for (Source& source : sources) readings.push_back(source.Read());
  const Subjects subjects = SubjectsIn(readings);
  Json answer = Overview(readings, subjects);
  const auto chosen = subjects.find(ValueOf(query, "subject"));
  answer["detail"] = chosen == subjects.end() ? Json() : Detail(chosen->second, query);
  return answer.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace

absl::Status Serve(std::string_view servers, ClientOptions options, uint16_t port) {
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> addresses, AddressesIn(servers));
  options.worker = "dashboard";
  options.shared_memory = options.keep_freed_memory = false;
  // The page polls again anyway. This leaves time for one retry, with a token that was read anew.
  options.retry_timeout = Seconds(0.1);
  std::deque<Source> sources;
  for (const std::string& address : addresses) sources.emplace_back(address, options);

  HttpServer http([&](const Query& query) { return AnswerPoll(sources, query); });
  GW_ASSIGN_OR_RETURN(const std::string url, http.Bind(port));
  GW_RETURN_IF_ERROR(CheckFirstAnswers(sources));
  std::cout << "dashboard at " << url << '\n' << std::flush;
  return http.Run();
}

}  // namespace gradwire::dashboard
