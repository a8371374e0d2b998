// The handlers of the Data service that move tensors into and out of tables (queues and replays),
// and their shared helpers. data_service.cc dispatches to them.
#pragma once

#include "gradwire/v1/data.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/reactors.h"

namespace gradwire::server {

using PutCall = ReadCall<v1::PutRequest>;
using DrainCall = BidiCall<v1::DrainRequest, v1::DrainResponse>;
using SampleCall = WriteCall<v1::SampleResponse>;

// These two functions serve the rest of a Put, to a queue and to a replay respectively. The call's
// current request must be the message that carried `header`.
Task<absl::StatusOr<PutResult>> PutItem(Backend& backend, PutCall& call, Queue& queue,
                                        const v1::PutHeader& header, const RequestId& request);
Task<absl::StatusOr<PutResult>> PutRows(Backend& backend, PutCall& call, Replay& replay,
                                        const v1::PutHeader& header, const RequestId& request);

// Lends items of a queue to the client, and waits for it to acknowledge or release them.
Task<absl::Status> ServeDrain(Backend& backend, DrainCall& call);
// Draws a batch of rows from a replay and sends it.
Task<absl::Status> ServeSample(Backend& backend, SampleCall& call,
                               const v1::SampleRequest& request);

// If `durable` is true, waits until all changes to tables so far are on disk.
Task<absl::Status> AwaitDurable(Backend& backend, Call& call, bool durable);

// Repeats `attempt` while it fails with TABLE_FULL, TOO_FEW_ROWS or MEMORY_FULL, until `deadline`.
// MEMORY_FULL is retried for at least the idle timeout. Returns the last attempt's status.
Task<absl::Status> KeepTrying(Backend& backend, Call& call, Table& table, Time deadline,
                              Call::Check attempt);

}  // namespace gradwire::server
