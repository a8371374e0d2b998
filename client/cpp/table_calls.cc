#include "client/cpp/table_calls.h"

#include "client/cpp/outgoing.h"
#include "client/cpp/shards.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/wire/messages.h"
#include "common/wire/table_messages.h"

namespace gradwire {
namespace internal {

absl::StatusOr<v1::GetTableResponse> GetTable(Connection& connection, std::string_view name,
                                              uint64_t size_bytes, Seconds wait,
                                              uint64_t group_size) {
  v1::GetTableRequest request;
  request.set_table(name);
  request.set_size_bytes(size_bytes);
  request.set_group_size(group_size);
  *request.mutable_wait() = wire::ToProto(wait);
  return CallUnary(connection, connection.data(), &v1::Data::Stub::GetTable, request);
}

absl::StatusOr<TableInfo> InfoOf(Connection& connection, std::string_view name) {
  GW_ASSIGN_OR_RETURN(const v1::GetTableResponse response, GetTable(connection, name));
  return wire::FromProto(response.table());
}

absl::StatusOr<PutResult> Put(Connection& connection, v1::PutHeader header,
                              std::span<const TensorView> tensors,
                              std::span<const double> priorities, Encoding compression,
                              Seconds wait, std::string_view given_id) {
  Outgoing outgoing({.compression = compression});
  GW_RETURN_IF_ERROR(outgoing.Add(tensors));
  connection.Identify(header, header.request_id());
  if (!given_id.empty()) header.set_request_id(given_id);
  const Countdown countdown(wait);

  const auto begin = [&](Call& call) {
    v1::PutRequest request;
    *request.mutable_header() = header;
    *request.mutable_header()->mutable_wait() = countdown.Left();
    // Mark the header for later attempts here. SendTo marks only the returned request, which lacks
    // the header if the priorities take several messages.
    MarkAsRetry(header);
    for (size_t first = 0; first < priorities.size(); first += kNumbersPerMessage) {
      if (first > 0) {
        call.Write(request);
        request.Clear();
      }
      const auto page =
          priorities.subspan(first, std::min(kNumbersPerMessage, priorities.size() - first));
      request.mutable_priorities()->Add(page.begin(), page.end());
    }
    return request;
  };
  GW_ASSIGN_OR_RETURN(const v1::PutResponse response,
                      outgoing.SendTo<v1::PutResponse>(connection, "Data/Put", 0, begin));
  return PutResult{response.first_id(), wire::FromProto(response.table())};
}

}  // namespace internal

namespace {

// Creates the table unless it exists with the same settings. If `settings` gives only the kind
// (queue or replay), the table must already exist and be of that kind.
absl::Status OpenTable(internal::Connection& connection, std::string_view name,
                       const v1::TableSettings& settings) {
  const bool has_settings = settings.capacity() > 0 || settings.max_bytes() > 0 ||
                            settings.durable() || settings.queue().drop_oldest() ||
                            settings.queue().has_group_timeout() || settings.replay().alpha() != 0;
  if (has_settings) {
    v1::CreateTableRequest request;
    request.set_table(name);
    *request.mutable_settings() = settings;
    return CallUnary(connection, connection.data(), &v1::Data::Stub::CreateTable, request).status();
  }
  GW_ASSIGN_OR_RETURN(const TableInfo info, internal::InfoOf(connection, name));
  if (std::holds_alternative<ReplaySettings>(info.settings.kind) == settings.has_replay())
    return absl::OkStatus();
  return Error(Reason::kSettingsConflict, "table ", Quoted(name), " is ",
               FormatSettings(info.settings), ": open it as that kind, or use another name");
}

}  // namespace

absl::StatusOr<Queue> Client::OpenQueue(std::string_view name, const QueueOptions& options) const {
  const QueueSettings queue{options.drop_oldest, options.group_timeout.value_or(Seconds())};
  v1::TableSettings settings =
      wire::ToProto(TableSettings{options.capacity, options.max_bytes, queue, options.durable});
  if (!options.group_timeout) settings.mutable_queue()->clear_group_timeout();
  GW_RETURN_IF_ERROR(OpenTable(shards_->first(), name, settings));
  return Queue(shards_->share(0), std::string(name));
}

absl::StatusOr<Replay> Client::OpenReplay(std::string_view name,
                                          const ReplayOptions& options) const {
  v1::TableSettings settings =
      wire::ToProto(TableSettings{options.capacity, options.max_bytes,
                                  ReplaySettings{options.alpha.value_or(0)}, options.durable});
  if (!options.alpha) settings.mutable_replay()->Clear();
  GW_RETURN_IF_ERROR(OpenTable(shards_->first(), name, settings));
  return Replay(shards_->share(0), std::string(name));
}

absl::StatusOr<std::vector<TableInfo>> Client::ListTables() const {
  std::vector<TableInfo> tables;
  v1::ListTablesRequest request;
  do {
    GW_ASSIGN_OR_RETURN(
        const v1::ListTablesResponse page,
        CallUnary(shards_->first(), shards_->first().data(), &v1::Data::Stub::ListTables, request));
    for (const v1::TableInfo& info : page.tables()) tables.push_back(wire::FromProto(info));
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return tables;
}

absl::Status Client::DeleteTable(std::string_view name) const {
  v1::DeleteTableRequest request;
  request.set_table(name);
  return Delete(shards_->first(), shards_->first().data(), &v1::Data::Stub::DeleteTable, request);
}

}  // namespace gradwire
