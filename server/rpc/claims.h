// Says what each request claims, which is what its token must allow. Serve and ReadHeader call
// ClaimOf on every request, so a new RPC does not compile until it is listed here.
#pragma once

#include "gradwire/v1/admin.pb.h"
#include "gradwire/v1/data.pb.h"
#include "gradwire/v1/reduce.pb.h"
#include "gradwire/v1/transport.pb.h"
#include "gradwire/v1/weights.pb.h"
#include "server/rpc/backend.h"
#include "server/rpc/scope.h"

namespace gradwire::server {

// Returns what judges a call's claims: the limits of its token, and the models' evictions.
Authority AuthorityFor(Backend& backend, const grpc::ServerContextBase& context);

// The handlers of these three claim kWrite if they would create what the request names.
Claim ClaimOf(const v1::PushRequest& request);
Claim ClaimOf(const v1::ConfigureRequest& request);
Claim ClaimOf(const v1::CreateTableRequest& request);
// Its handler claims kWrite if the bundle is not empty.
Claim ClaimOf(const v1::SetOptimizerStateRequest& request);

Claim ClaimOf(const v1::PullRequest& request);
Claim ClaimOf(const v1::WatchRequest& request);
Claim ClaimOf(const v1::DeleteModelRequest& request);

Claim ClaimOf(const v1::StepRequest& request);
Claim ClaimOf(const v1::AllReduceRequest& request);
Claim ClaimOf(const v1::JoinRequest& request);
Claim ClaimOf(const v1::HistoryRequest& request);
Claim ClaimOf(const v1::GetOptimizerStateRequest& request);
Claim ClaimOf(const v1::GetWritesRequest& request);
Claim ClaimOf(const v1::CatchUpRequest& request);
Claim ClaimOf(const v1::RefreshRequest& request);

Claim ClaimOf(const v1::GetTableRequest& request);
Claim ClaimOf(const v1::DeleteTableRequest& request);
Claim ClaimOf(const v1::PutRequest& request);
Claim ClaimOf(const v1::DrainRequest& request);
Claim ClaimOf(const v1::SampleRequest& request);
Claim ClaimOf(const v1::UpdatePrioritiesRequest& request);

Claim ClaimOf(const v1::GetActivityRequest& request);
Claim ClaimOf(const v1::CheckpointRequest& request);
Claim ClaimOf(const v1::ListCheckpointsRequest& request);
Claim ClaimOf(const v1::RollbackRequest& request);
Claim ClaimOf(const v1::EvictRequest& request);
inline Claim ClaimOf(const v1::GetIdentityRequest& /*request*/) { return {}; }

// The handlers of these leave out what the caller may not read.
inline Claim ClaimOf(const v1::ListModelsRequest& /*request*/) { return {}; }
inline Claim ClaimOf(const v1::ListTablesRequest& /*request*/) { return {}; }
inline Claim ClaimOf(const v1::GetStatusRequest& /*request*/) { return {}; }

// A share belongs to whichever call has the same secret key, and that call makes the claim.
inline Claim ClaimOf(const v1::PutShareRequest& /*request*/) { return {Access::kContribute}; }
inline Claim ClaimOf(const v1::GetShareRequest& /*request*/) { return {}; }

}  // namespace gradwire::server
