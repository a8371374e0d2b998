#include "common/wire/messages.h"

#include <algorithm>
#include <cmath>

#include "google/protobuf/util/time_util.h"

namespace gradwire::wire {
namespace {

constexpr double kCenturySeconds = 100 * 365 * 86400.0;

double Bounded(double seconds) {
  return std::isnan(seconds) ? 0 : std::clamp(seconds, -kCenturySeconds, kCenturySeconds);
}

v1::OpenRound ToProto(const OpenRound& round) {
  v1::OpenRound message;
  message.set_tag(round.tag);
  *message.mutable_age() = wire::ToProto(round.age);
  message.set_size(round.size);
  message.mutable_arrived()->Add(round.arrived.begin(), round.arrived.end());
  message.mutable_awaited()->Add(round.awaited.begin(), round.awaited.end());
  *message.mutable_timeout() = wire::ToProto(round.timeout);
  return message;
}

OpenRound FromProto(const v1::OpenRound& message) {
  return {message.tag(),
          wire::FromProto(message.age()),
          message.size(),
          ToVector(message.arrived()),
          ToVector(message.awaited()),
          wire::FromProto(message.timeout())};
}

}  // namespace

google::protobuf::Duration ToProto(Seconds time) {
  return google::protobuf::util::TimeUtil::NanosecondsToDuration(
      std::llround(Bounded(time.count()) * 1e9));
}

Seconds FromProto(const google::protobuf::Duration& message) {
  return Seconds(Bounded(static_cast<double>(message.seconds()) + message.nanos() / 1e9));
}

google::protobuf::Timestamp ToProto(std::chrono::system_clock::time_point time) {
  return google::protobuf::util::TimeUtil::NanosecondsToTimestamp(
      std::chrono::nanoseconds(time.time_since_epoch()).count());
}

std::chrono::system_clock::time_point FromProto(const google::protobuf::Timestamp& message) {
  using Clock = std::chrono::system_clock;
  return Clock::time_point(std::chrono::duration_cast<Clock::duration>(
      std::chrono::nanoseconds(google::protobuf::util::TimeUtil::TimestampToNanoseconds(message))));
}

v1::Version ToProto(const Version& version) {
  v1::Version message;
  message.set_number(version.number);
  message.set_epoch(version.epoch);
  return message;
}

Version FromProto(const v1::Version& message) { return {message.number(), message.epoch()}; }

std::optional<Version> VersionIf(bool present, const v1::Version& message) {
  if (!present) return std::nullopt;
  return FromProto(message);
}

v1::ModelInfo ToProto(const ModelInfo& info) {
  v1::ModelInfo message;
  message.set_name(info.name);
  *message.mutable_version() = ToProto(info.version);
  message.mutable_metadata()->insert(info.metadata.begin(), info.metadata.end());
  message.set_tensor_count(info.tensor_count);
  message.set_size_bytes(info.size_bytes);
  message.mutable_kept_versions()->Add(info.kept_versions.begin(), info.kept_versions.end());
  message.set_steps(info.steps);
  message.set_id(info.id);
  message.mutable_schedule()->insert(info.schedule.begin(), info.schedule.end());
  return message;
}

ModelInfo FromProto(const v1::ModelInfo& message) {
  return {.name = message.name(),
          .version = FromProto(message.version()),
          .metadata = {message.metadata().begin(), message.metadata().end()},
          .tensor_count = message.tensor_count(),
          .size_bytes = message.size_bytes(),
          .kept_versions = ToVector(message.kept_versions()),
          .steps = message.steps(),
          .id = message.id(),
          .schedule = {message.schedule().begin(), message.schedule().end()}};
}

v1::ServerStatus ToProto(const ServerStatus& status) {
  v1::ServerStatus message;
  message.set_release(status.release);
  message.set_device(status.device);
  message.set_threads(status.threads);
  v1::HostMemory& host = *message.mutable_host_memory();
  host.set_limit_bytes(status.host_memory.limit_bytes);
  host.set_reserved_bytes(status.host_memory.reserved_bytes);
  host.set_resident_bytes(status.host_memory.resident_bytes);
  host.set_peak_resident_bytes(status.host_memory.peak_resident_bytes);
  host.set_table_limit_bytes(status.host_memory.table_limit_bytes);
  host.set_table_bytes(status.host_memory.table_bytes);
  if (status.gpu_memory) {
    message.mutable_gpu_memory()->set_allocated_bytes(status.gpu_memory->allocated_bytes);
    message.mutable_gpu_memory()->set_reserved_bytes(status.gpu_memory->reserved_bytes);
  }
  message.set_open_streams(status.open_streams);
  return message;
}

ServerStatus FromProto(const v1::ServerStatus& message) {
  const v1::HostMemory& host = message.host_memory();
  ServerStatus status{
      .release = message.release(),
      .device = message.device(),
      .threads = message.threads(),
      .host_memory = {host.limit_bytes(), host.reserved_bytes(), host.resident_bytes(),
                      host.peak_resident_bytes(), host.table_limit_bytes(), host.table_bytes()},
      .open_streams = message.open_streams()};
  if (message.has_gpu_memory()) {
    status.gpu_memory = {message.gpu_memory().allocated_bytes(),
                         message.gpu_memory().reserved_bytes()};
  }
  return status;
}

v1::ModelStatus ToProto(const ModelStatus& status) {
  v1::ModelStatus message;
  *message.mutable_model() = ToProto(status.model);
  message.set_configured(status.configured);
  message.set_saved_version(status.saved_version);
  message.set_save_error(status.save_error);
  message.set_closed_rounds(status.closed_rounds);
  message.mutable_members()->Add(status.members.begin(), status.members.end());
  if (status.open_round) *message.mutable_open_round() = ToProto(*status.open_round);
  message.mutable_metrics()->insert(status.metrics.begin(), status.metrics.end());
  if (status.gradient_norm) message.set_gradient_norm(*status.gradient_norm);
  if (status.saved_age) *message.mutable_saved_age() = ToProto(*status.saved_age);
  message.mutable_held_versions()->Add(status.held_versions.begin(), status.held_versions.end());
  message.mutable_subscribers()->insert(status.subscribers.begin(), status.subscribers.end());
  message.mutable_evicted()->Add(status.evicted.begin(), status.evicted.end());
  return message;
}

ModelStatus FromProto(const v1::ModelStatus& message) {
  ModelStatus status{FromProto(message.model()), message.configured(), ToVector(message.members())};
  if (message.has_open_round()) status.open_round = FromProto(message.open_round());
  status.saved_version = message.saved_version();
  status.save_error = message.save_error();
  status.closed_rounds = message.closed_rounds();
  status.metrics = {message.metrics().begin(), message.metrics().end()};
  if (message.has_gradient_norm()) status.gradient_norm = message.gradient_norm();
  if (message.has_saved_age()) status.saved_age = FromProto(message.saved_age());
  status.held_versions = ToVector(message.held_versions());
  status.subscribers = {message.subscribers().begin(), message.subscribers().end()};
  status.evicted = ToVector(message.evicted());
  return status;
}

v1::KeptCheckpoint ToProto(const KeptCheckpoint& kept) {
  v1::KeptCheckpoint message;
  *message.mutable_model() = ToProto(kept.model);
  message.set_round(kept.round);
  if (kept.saved_at) *message.mutable_saved_at() = ToProto(*kept.saved_at);
  message.mutable_metrics()->insert(kept.metrics.begin(), kept.metrics.end());
  message.set_undone(kept.undone);
  message.mutable_outliers()->Add(kept.outliers.begin(), kept.outliers.end());
  message.set_candidate(kept.candidate);
  return message;
}

KeptCheckpoint FromProto(const v1::KeptCheckpoint& message) {
  KeptCheckpoint kept{.model = FromProto(message.model()),
                      .round = message.round(),
                      .metrics = {message.metrics().begin(), message.metrics().end()},
                      .undone = message.undone(),
                      .outliers = ToVector(message.outliers()),
                      .candidate = message.candidate()};
  if (message.has_saved_at()) kept.saved_at = FromProto(message.saved_at());
  return kept;
}

v1::GroupStatus ToProto(const GroupStatus& status) {
  v1::GroupStatus message;
  message.set_name(status.name);
  message.mutable_members()->Add(status.members.begin(), status.members.end());
  message.set_closed_rounds(status.closed_rounds);
  message.set_open_rounds(status.open_rounds);
  if (status.oldest_open_round) {
    *message.mutable_oldest_open_round() = ToProto(*status.oldest_open_round);
  }
  return message;
}

GroupStatus FromProto(const v1::GroupStatus& message) {
  GroupStatus status{message.name(), ToVector(message.members()), message.closed_rounds(),
                     message.open_rounds()};
  if (message.has_oldest_open_round()) {
    status.oldest_open_round = FromProto(message.oldest_open_round());
  }
  return status;
}

}  // namespace gradwire::wire
