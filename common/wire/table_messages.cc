#include "common/wire/table_messages.h"

#include "common/wire/messages.h"

namespace gradwire::wire {

v1::TableSettings ToProto(const TableSettings& settings) {
  v1::TableSettings message;
  message.set_capacity(settings.capacity);
  message.set_max_bytes(settings.max_bytes);
  message.set_durable(settings.durable);
  if (const auto* replay = std::get_if<ReplaySettings>(&settings.kind)) {
    message.mutable_replay()->set_alpha(replay->alpha);
    message.mutable_replay()->set_uniform(replay->alpha == 0);
  } else {
    const auto& queue = std::get<QueueSettings>(settings.kind);
    message.mutable_queue()->set_drop_oldest(queue.drop_oldest);
    *message.mutable_queue()->mutable_group_timeout() = ToProto(queue.group_timeout);
  }
  return message;
}

TableSettings FromProto(const v1::TableSettings& message) {
  QueueSettings queue{message.queue().drop_oldest()};
  if (message.queue().has_group_timeout())
    queue.group_timeout = FromProto(message.queue().group_timeout());
  TableSettings settings{.capacity = message.capacity(),
                         .max_bytes = message.max_bytes(),
                         .kind = queue,
                         .durable = message.durable()};
  if (message.has_replay()) {
    const v1::ReplaySettings& replay = message.replay();
    settings.kind = HasAlpha(replay) ? ReplaySettings{replay.alpha()} : ReplaySettings{};
  }
  return settings;
}

v1::TableInfo ToProto(const TableInfo& info) {
  v1::TableInfo message;
  message.set_name(info.name);
  *message.mutable_settings() = ToProto(info.settings);
  message.set_size(info.size);
  message.set_size_bytes(info.size_bytes);
  message.set_added(info.added);
  message.set_removed(info.removed);
  message.set_dropped(info.dropped);
  message.set_lent(info.lent);
  message.set_set_aside(info.set_aside);
  message.set_sampled(info.sampled);
  message.set_incomplete(info.incomplete);
  message.set_dropped_overflow(info.dropped_overflow);
  message.set_dropped_stale(info.dropped_stale);
  message.set_dropped_expired(info.dropped_expired);
  return message;
}

TableInfo FromProto(const v1::TableInfo& message) {
  return {.name = message.name(),
          .settings = FromProto(message.settings()),
          .size = message.size(),
          .size_bytes = message.size_bytes(),
          .added = message.added(),
          .removed = message.removed(),
          .dropped = message.dropped(),
          .lent = message.lent(),
          .set_aside = message.set_aside(),
          .sampled = message.sampled(),
          .incomplete = message.incomplete(),
          .dropped_overflow = message.dropped_overflow(),
          .dropped_stale = message.dropped_stale(),
          .dropped_expired = message.dropped_expired()};
}

v1::Item ToProto(const ItemInfo& item) {
  v1::Item message;
  message.set_id(item.id);
  message.mutable_metadata()->insert(item.metadata.begin(), item.metadata.end());
  if (item.produced_by) *message.mutable_produced_by() = ToProto(*item.produced_by);
  message.set_deliveries(item.deliveries);
  message.set_group(item.group);
  message.set_group_size(item.group_size);
  return message;
}

ItemInfo FromProto(const v1::Item& message) {
  return {.id = message.id(),
          .metadata = {message.metadata().begin(), message.metadata().end()},
          .produced_by = VersionIf(message.has_produced_by(), message.produced_by()),
          .deliveries = message.deliveries(),
          .group = message.group(),
          .group_size = message.group_size()};
}

}  // namespace gradwire::wire
