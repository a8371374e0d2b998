// The types that describe tables, through which workers pass data to each other. A table is a
// queue, which hands each item to one consumer, or a replay, whose rows are sampled. The types
// mirror the messages in protos/gradwire/v1/data.proto.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "gradwire/model.h"

namespace gradwire {

// The settings that apply only to a queue.
struct QueueSettings {
  // If true, a full queue drops its oldest items instead of making producers wait.
  // TableInfo::dropped counts them.
  bool drop_oldest = false;
  // An incomplete group is dropped once it has had no new item for this long.
  Seconds group_timeout{600};

  bool operator==(const QueueSettings&) const = default;
};

// The settings that apply only to a replay.
struct ReplaySettings {
  // A row is sampled with a probability proportional to priority^alpha, so 0 samples uniformly.
  double alpha = 1;

  bool operator==(const ReplaySettings&) const = default;
};

// The settings with which a table is created.
struct TableSettings {
  // The capacity in items for a queue, or in rows for a replay. Required.
  uint64_t capacity = 0;
  // The most bytes of tensors that the table may hold. With 0, only the server's --table-memory
  // limits them.
  uint64_t max_bytes = 0;
  std::variant<QueueSettings, ReplaySettings> kind;
  // If true, changes are written to disk before the server answers, and so survive a crash. The
  // server must have a state folder (--state-dir).
  bool durable = false;

  bool operator==(const TableSettings&) const = default;
};

// A table's settings and counters. The counters are in items for a queue, and in rows for a replay.
struct TableInfo {
  std::string name;
  TableSettings settings;
  uint64_t size = 0;
  uint64_t size_bytes = 0;
  // Running totals, which always satisfy added = size + removed + dropped.
  uint64_t added = 0;
  uint64_t removed = 0;
  uint64_t dropped = 0;
  // The number of items that a consumer has drained and not yet acknowledged. Included in `size`.
  uint64_t lent = 0;
  // The number of items whose delivery failed too often. Only a drain that asks for set-aside items
  // returns them. Included in `size`.
  uint64_t set_aside = 0;
  // The number of rows that have been sampled from a replay since the server started.
  uint64_t sampled = 0;
  // The number of items whose group is not complete yet. Included in `size`.
  uint64_t incomplete = 0;
  // These three add up to `dropped`. They count what was dropped to make room, what a drain with
  // `not_older_than` dropped, and the items of groups that stayed incomplete.
  uint64_t dropped_overflow = 0;
  uint64_t dropped_stale = 0;
  uint64_t dropped_expired = 0;
};

// The server's answer to a put.
struct PutResult {
  // The id of the new item, or of the first new row. The other rows have consecutive ids.
  uint64_t first_id = 0;
  TableInfo table;
};

// Everything that a queue stores with an item, apart from its tensors.
struct ItemInfo {
  uint64_t id = 0;
  Metadata metadata;
  // The version of the weights that produced the item, if the producer named one.
  std::optional<Version> produced_by;
  // How many times the item has been lent to a consumer, including this time. The count starts
  // again when a stage has added its fields.
  uint32_t deliveries = 0;
  // The name of the item's group and its number of items. Empty and 0 if the item is in no group.
  std::string group;
  uint64_t group_size = 0;
};

}  // namespace gradwire
