// The protocol's fixed limits, which the server and the C++ client share. Together they keep every
// message under gRPC's default limit of 4 MiB.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

inline constexpr size_t kMaxMessageBytes = 4 * kMiB;
// The most tensor bytes in one message. Tensors are streamed as a series of such chunks.
inline constexpr size_t kChunkBytes = 2 * kMiB;
// The bounds of a stream's HTTP/2 flow-control window. The smallest window fits one whole chunk.
inline constexpr uint64_t kSmallestWindow = kChunkBytes + 64 * kKiB;
inline constexpr uint64_t kLargestWindow = 1024 * kMiB;
// The most bytes of tensor specs, model descriptions or round records in one message.
inline constexpr size_t kListBytesPerMessage = kMiB;
// The largest Configure request. It is below the message limit because the reply repeats the
// parameter groups and adds the model's metadata.
inline constexpr size_t kMaxConfigureBytes = 3 * kMiB;

// The longest name of a model, group, worker or metric, and the longest tag or request id.
inline constexpr size_t kMaxNameBytes = 128;
inline constexpr size_t kMaxTensorNameBytes = kKiB;
inline constexpr size_t kMaxDimensions = 64;
// The most bytes in a bundle (the tensors of one transfer). This is far above any real size, and
// low enough that sums of sizes cannot overflow.
inline constexpr uint64_t kMaxBundleBytes = uint64_t{1} << 50;

inline constexpr size_t kMaxMetadataBytes = 64 * kKiB;
inline constexpr size_t kMaxMetadataEntries = 1024;
inline constexpr size_t kMaxKeptVersions = 1024;
inline constexpr size_t kMaxParameterGroups = 4096;
// The most contributions to a round, and the most members of a model or a group. A list of their
// names fits in 512 KiB.
inline constexpr size_t kMaxWorkers = 4096;
inline constexpr size_t kMaxMetrics = 64;
// The most bytes of names and numbers in a learning rate schedule. This leaves room for two numbers
// per parameter group.
inline constexpr size_t kMaxScheduleBytes = 256 * kKiB;
inline constexpr size_t kMaxShards = 256;
// The longest epoch in a queue item's `produced_by`. A sharded model's epoch is a comma-separated
// list of every shard's epoch.
inline constexpr size_t kMaxEpochBytes = 64 * kMaxShards;
// The largest version or round number that a caller may set. It is far from overflow, and JSON
// represents it exactly.
inline constexpr uint64_t kMaxNumber = uint64_t{1} << 53;

// After this many failed deliveries, a queue's item is set aside, so ordinary drains skip it.
inline constexpr uint32_t kMaxFailedDeliveries = 5;
// The most replay rows in one Put or Sample call.
inline constexpr size_t kMaxRows = size_t{1} << 20;
// The most ids, weights or priorities in one message. The limit is small because the same message
// may also carry specs and a chunk.
inline constexpr size_t kNumbersPerMessage = 16384;

}  // namespace gradwire
