// The calls that queues and replays share.
#pragma once

#include <span>

#include "client/cpp/connection.h"

namespace gradwire::internal {

absl::StatusOr<v1::GetTableResponse> GetTable(Connection& connection, std::string_view name,
                                              uint64_t size_bytes = 0, Seconds wait = {});
absl::StatusOr<TableInfo> InfoOf(Connection& connection, std::string_view name);

absl::StatusOr<PutResult> Put(Connection& connection, v1::PutHeader header,
                              std::span<const TensorView> tensors,
                              std::span<const double> priorities, Encoding compression,
                              Seconds wait);

}  // namespace gradwire::internal
