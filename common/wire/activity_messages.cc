#include "common/wire/activity_messages.h"

#include "common/wire/messages.h"
#include "common/wire/training_messages.h"

namespace gradwire::wire {
namespace {

static_assert(static_cast<int>(WorkerEventKind::kTimedOut) == v1::WORKER_EVENT_KIND_TIMED_OUT);

v1::WorkerEvent EventToProto(const WorkerEvent& event) {
  v1::WorkerEvent message;
  message.set_sequence(event.sequence);
  *message.mutable_time() = wire::ToProto(event.time);
  message.set_worker(event.worker);
  message.set_kind(static_cast<v1::WorkerEventKind>(event.kind));
  message.set_round(event.round);
  if (event.outcome) message.set_outcome(static_cast<v1::Outcome>(*event.outcome));
  if (event.lateness) *message.mutable_lateness() = wire::ToProto(*event.lateness);
  if (event.staleness) message.set_staleness(*event.staleness);
  return message;
}

WorkerEvent EventFromProto(const v1::WorkerEvent& message) {
  WorkerEvent event{.sequence = message.sequence(),
                    .time = wire::FromProto(message.time()),
                    .worker = message.worker(),
                    .kind = static_cast<WorkerEventKind>(message.kind()),
                    .round = message.round()};
  if (message.has_outcome()) event.outcome = static_cast<Outcome>(message.outcome());
  if (message.has_lateness()) event.lateness = wire::FromProto(message.lateness());
  if (message.has_staleness()) event.staleness = message.staleness();
  return event;
}

}  // namespace

v1::Activity ToProto(const Activity& activity) {
  v1::Activity message;
  *message.mutable_time() = ToProto(activity.time);
  for (const WorkerEvent& event : activity.events) *message.add_events() = EventToProto(event);
  for (const ModelReader& reader : activity.readers) {
    v1::ModelReader& added = *message.add_readers();
    added.set_worker(reader.worker);
    added.set_version(reader.version);
    *added.mutable_pulled_at() = ToProto(reader.pulled_at);
  }
  for (const RoundRecord& round : activity.rounds) *message.add_rounds() = ToProto(round);
  return message;
}

Activity FromProto(const v1::Activity& message) {
  Activity activity{.time = FromProto(message.time())};
  for (const v1::WorkerEvent& event : message.events())
    activity.events.push_back(EventFromProto(event));
  for (const v1::ModelReader& reader : message.readers())
    activity.readers.push_back({reader.worker(), reader.version(), FromProto(reader.pulled_at())});
  for (const v1::RoundRecord& round : message.rounds()) activity.rounds.push_back(FromProto(round));
  return activity;
}

}  // namespace gradwire::wire
