#include "gradwire/queue.h"

#include <algorithm>

#include "client/cpp/errors.h"
#include "client/cpp/incoming.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/table_calls.h"
#include "client/cpp/transport/call.h"
#include "common/base/limits.h"
#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "common/wire/table_messages.h"

namespace gradwire {

struct Loan::State {
  ~State() { Close().IgnoreError(); }

  // Reads all the items of the drain. The stream stays open afterwards, for the acknowledgements.
  absl::Status ReadItems() {
    std::optional<internal::Incoming> incoming;
    for (v1::DrainResponse response; call.Read(response); response.Clear()) {
      if (response.end()) return absl::OkStatus();
      if (response.has_item()) {
        owed.insert(items.emplace_back(Item{wire::FromProto(response.item())}).id);
        incoming.emplace(connection->pool());
      }
      if (!incoming) continue;
      if (absl::Status status = incoming->Add(response.chunk()); !status.ok()) {
        call.Cancel();
        return status;
      }
      if (incoming->complete()) items.back().tensors = incoming->TakeTensors();
    }
    GW_RETURN_IF_ERROR(Close());
    return internal::EndedEarly();
  }

  absl::Status Close() {
    if (!std::exchange(open, false)) return ending;
    call.EndSending();
    return ending = call.Finish();
  }

  std::shared_ptr<internal::Connection> connection;
  internal::Call call{*connection, "Data/Drain"};
  bool open = true;
  std::vector<Item> items;
  // The ids of the items that have been neither acknowledged nor released.
  absl::flat_hash_set<uint64_t> owed;
  // The call's final status, once the stream is closed.
  absl::Status ending;
};

Loan::Loan(std::unique_ptr<State> state) : state_(std::move(state)) {}
Loan::Loan(Loan&&) noexcept = default;
Loan& Loan::operator=(Loan&&) noexcept = default;
Loan::~Loan() = default;

const std::vector<Item>& Loan::items() const { return state_->items; }

std::vector<std::span<const Item>> Loan::groups() const {
  std::vector<std::span<const Item>> groups;
  for (std::span<const Item> rest = items(); !rest.empty();) {
    const size_t size = std::clamp<size_t>(rest.front().group_size, 1, rest.size());
    groups.push_back(rest.first(size));
    rest = rest.subspan(size);
  }
  return groups;
}

absl::Status Loan::AddFields(uint64_t id, std::span<const TensorView> fields,
                             Encoding compression) {
  State& state = *state_;
  GW_RETURN_IF_ERROR(state.ending);
  if (!state.open || !state.owed.contains(id)) {
    return Error(Reason::kInvalidRequest, "item ", id,
                 " is not on this loan: add its fields before Ack, Release or Close");
  }
  internal::Outgoing outgoing({.compression = compression});
  GW_RETURN_IF_ERROR(outgoing.Add(fields));
  v1::DrainRequest request;
  request.set_add_to(id);
  const absl::Status sent = outgoing.WriteTo(state.call, request, state.connection->pool(), 0);
  if (!sent.ok()) {
    state.open = false;
    return state.ending = state.call.Abandon(sent);
  }
  if (v1::DrainResponse response; state.call.Read(response)) return absl::OkStatus();
  GW_RETURN_IF_ERROR(Close());
  return internal::EndedEarly();
}

absl::Status Loan::Ack(std::span<const uint64_t> ids) { return Settle(ids, /*acknowledge=*/true); }

absl::Status Loan::Release(std::span<const uint64_t> ids) {
  return Settle(ids, /*acknowledge=*/false);
}

absl::Status Loan::Settle(std::span<const uint64_t> ids, bool acknowledge) {
  State& state = *state_;
  if (!state.open && !state.owed.empty()) {
    GW_RETURN_IF_ERROR(state.ending);
    return Error(Reason::kInvalidRequest, "these items were given back: acknowledge before Close");
  }
  v1::DrainRequest request;
  for (size_t i = 0; i < ids.size() && state.open; ++i) {
    state.owed.erase(ids[i]);
    (acknowledge ? request.mutable_acknowledge() : request.mutable_release())->Add(ids[i]);
    if (i + 1 < ids.size() && (i + 1) % kNumbersPerMessage != 0) continue;
    if (!state.call.Write(request)) return Close();
    request.Clear();
  }
  return state.owed.empty() ? Close() : absl::OkStatus();
}

absl::Status Loan::Ack() {
  return Ack(std::vector<uint64_t>(state_->owed.begin(), state_->owed.end()));
}

absl::Status Loan::Close() { return state_->Close(); }

absl::StatusOr<PutResult> Queue::Put(std::span<const TensorView> tensors,
                                     const PutOptions& options) const {
  v1::PutHeader header;
  header.set_table(name_);
  header.mutable_metadata()->insert(options.metadata.begin(), options.metadata.end());
  if (options.produced_by) *header.mutable_produced_by() = wire::ToProto(*options.produced_by);
  header.set_group(options.group);
  header.set_group_size(options.group_size);
  return internal::Put(*connection_, std::move(header), tensors, {}, options.compression,
                       options.wait, options.request_id);
}

absl::StatusOr<Loan> Queue::Drain(const DrainOptions& options) const {
  v1::DrainRequest request;
  v1::DrainHeader& header = *request.mutable_header();
  header.set_table(name_);
  header.set_max_items(options.max_items);
  header.set_min_items(options.min_items);
  header.set_set_aside(options.set_aside);
  header.set_newest_first(options.newest_first);
  header.mutable_having()->Add(options.having.begin(), options.having.end());
  header.mutable_lacking()->Add(options.lacking.begin(), options.lacking.end());
  if (options.fields)
    header.mutable_fields()->mutable_names()->Add(options.fields->begin(), options.fields->end());
  if (options.not_older_than)
    *header.mutable_not_older_than() = wire::ToProto(*options.not_older_than);
  if (options.lease) *header.mutable_lease() = wire::ToProto(*options.lease);
  const internal::Countdown wait(options.wait);

  return internal::Retries(*connection_).Run([&]() -> absl::StatusOr<Loan> {
    *header.mutable_wait() = wait.Left();
    std::unique_ptr<Loan::State> state(new Loan::State{connection_});
    state->call.Write(request);
    GW_RETURN_IF_ERROR(state->ReadItems());
    return Loan(std::move(state));
  });
}

absl::StatusOr<bool> Queue::HasRoom(uint64_t size_bytes, Seconds wait, uint64_t group_size) const {
  GW_ASSIGN_OR_RETURN(const v1::GetTableResponse response,
                      internal::GetTable(*connection_, name_, size_bytes, wait, group_size));
  return response.has_room();
}

absl::StatusOr<TableInfo> Queue::Info() const { return internal::InfoOf(*connection_, name_); }

}  // namespace gradwire
