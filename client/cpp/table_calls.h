// The calls to the Data service that Queue, Replay and ReplayWriter share. A table is a queue or a
// replay.
#pragma once

#include <span>

#include "client/cpp/connection.h"

namespace gradwire::internal {

// Returns the table's info, and whether it has room for an item of `size_bytes`, or for a group of
// such items. Waits up to `wait` for room.
absl::StatusOr<v1::GetTableResponse> GetTable(Connection& connection, std::string_view name,
                                              uint64_t size_bytes = 0, Seconds wait = {},
                                              uint64_t group_size = 0);
absl::StatusOr<TableInfo> InfoOf(Connection& connection, std::string_view name);

// Uploads a queue item or replay rows, with retries. Waits up to `wait` for room. If `header` has a
// request id, it must come from Connection::NewRequestId. Otherwise a new one is made, unless the
// user has chosen `given_id`.
absl::StatusOr<PutResult> Put(Connection& connection, v1::PutHeader header,
                              std::span<const TensorView> tensors,
                              std::span<const double> priorities, Encoding compression,
                              Seconds wait, std::string_view given_id = "");

}  // namespace gradwire::internal
