#include "common/wire/training_messages.h"

#include "common/base/status_macros.h"
#include "common/wire/messages.h"
#include "gradwire/error.h"

namespace gradwire::wire {
namespace {

static_assert(static_cast<int>(Outcome::kPartial) == v1::OUTCOME_PARTIAL);
static_assert(static_cast<int>(Reply::kNone) == v1::REPLY_NONE);
static_assert(static_cast<int>(Combine::kTrimmedMean) == v1::COMBINE_TRIMMED_MEAN);

template <typename AnyAdam>
void SetAdam(const AnyAdam& adam, v1::Adam& message) {
  message.set_beta1(adam.beta1);
  message.set_beta2(adam.beta2);
  message.set_eps(adam.eps);
  message.set_amsgrad(adam.amsgrad);
}

void SetAlgorithm(const Sgd& sgd, v1::ParameterGroup& group) {
  v1::Sgd& message = *group.mutable_sgd();
  message.set_momentum(sgd.momentum);
  message.set_dampening(sgd.dampening);
  message.set_nesterov(sgd.nesterov);
}

void SetAlgorithm(const Adam& adam, v1::ParameterGroup& group) {
  SetAdam(adam, *group.mutable_adam());
}

void SetAlgorithm(const AdamW& adam, v1::ParameterGroup& group) {
  SetAdam(adam, *group.mutable_adamw());
}

void SetAlgorithm(const RmsProp& rmsprop, v1::ParameterGroup& group) {
  v1::RmsProp& message = *group.mutable_rmsprop();
  message.set_alpha(rmsprop.alpha);
  message.set_eps(rmsprop.eps);
  message.set_momentum(rmsprop.momentum);
  message.set_centered(rmsprop.centered);
}

void SetAlgorithm(const Adagrad& adagrad, v1::ParameterGroup& group) {
  v1::Adagrad& message = *group.mutable_adagrad();
  message.set_lr_decay(adagrad.lr_decay);
  message.set_initial_accumulator_value(adagrad.initial_accumulator_value);
  message.set_eps(adagrad.eps);
}

template <typename AnyAdam>
AnyAdam GetAdam(const v1::Adam& message) {
  AnyAdam adam{.amsgrad = message.amsgrad()};
  if (message.has_beta1()) adam.beta1 = message.beta1();
  if (message.has_beta2()) adam.beta2 = message.beta2();
  if (message.has_eps()) adam.eps = message.eps();
  return adam;
}

absl::StatusOr<Algorithm> GetAlgorithm(const v1::ParameterGroup& group) {
  switch (group.algorithm_case()) {
    case v1::ParameterGroup::kSgd:
      return Sgd{group.sgd().momentum(), group.sgd().dampening(), group.sgd().nesterov()};
    case v1::ParameterGroup::kAdam:
      return GetAdam<Adam>(group.adam());
    case v1::ParameterGroup::kAdamw:
      return GetAdam<AdamW>(group.adamw());
    case v1::ParameterGroup::kRmsprop: {
      const v1::RmsProp& message = group.rmsprop();
      RmsProp rmsprop{.momentum = message.momentum(), .centered = message.centered()};
      if (message.has_alpha()) rmsprop.alpha = message.alpha();
      if (message.has_eps()) rmsprop.eps = message.eps();
      return rmsprop;
    }
    case v1::ParameterGroup::kAdagrad: {
      const v1::Adagrad& message = group.adagrad();
      Adagrad adagrad{message.lr_decay(), message.initial_accumulator_value()};
      if (message.has_eps()) adagrad.eps = message.eps();
      return adagrad;
    }
    case v1::ParameterGroup::ALGORITHM_NOT_SET:
      break;
  }
  return Error(Reason::kInvalidRequest,
               "a parameter group has no algorithm: set sgd, adam, adamw, rmsprop or adagrad");
}

}  // namespace

GroupMessages ToProto(const std::vector<ParameterGroup>& groups) {
  GroupMessages messages;
  for (const ParameterGroup& group : groups) {
    v1::ParameterGroup& message = *messages.Add();
    message.mutable_names()->Add(group.names.begin(), group.names.end());
    message.set_all_remaining(group.all_remaining);
    if (group.learning_rate) message.set_learning_rate(*group.learning_rate);
    if (group.weight_decay) message.set_weight_decay(*group.weight_decay);
    message.set_maximize(group.maximize);
    std::visit([&](const auto& algorithm) { SetAlgorithm(algorithm, message); }, group.algorithm);
  }
  return messages;
}

absl::StatusOr<std::vector<ParameterGroup>> FromProto(const GroupMessages& messages) {
  std::vector<ParameterGroup> groups;
  for (const v1::ParameterGroup& message : messages) {
    ParameterGroup& group = groups.emplace_back();
    group.names = ToVector(message.names());
    group.all_remaining = message.all_remaining();
    GW_ASSIGN_OR_RETURN(group.algorithm, GetAlgorithm(message));
    if (message.has_learning_rate()) group.learning_rate = message.learning_rate();
    if (message.has_weight_decay()) group.weight_decay = message.weight_decay();
    group.maximize = message.maximize();
  }
  return groups;
}

v1::RoundPolicy ToProto(const RoundPolicy& policy) {
  v1::RoundPolicy message;
  message.set_size(policy.size);
  message.set_min_size(policy.min_size);
  *message.mutable_timeout() = ToProto(policy.timeout);
  message.set_sum(policy.sum);
  message.set_overlap(policy.overlap);
  message.set_combine(static_cast<v1::Combine>(policy.combine));
  message.set_max_norm(policy.max_norm);
  message.set_max_weight(policy.max_weight);
  return message;
}

RoundPolicy FromProto(const v1::RoundPolicy& message) {
  RoundPolicy policy{.size = message.size(),
                     .min_size = message.min_size(),
                     .sum = message.sum(),
                     .overlap = message.overlap(),
                     .combine = static_cast<Combine>(message.combine()),
                     .max_norm = message.max_norm(),
                     .max_weight = message.max_weight()};
  if (message.has_timeout()) policy.timeout = FromProto(message.timeout());
  return policy;
}

v1::Training ToProto(const Training& training) {
  v1::Training message;
  *message.mutable_groups() = ToProto(training.groups);
  *message.mutable_round() = ToProto(training.round);
  if (training.max_staleness) message.set_max_staleness(*training.max_staleness);
  message.set_clip_norm(training.clip_norm);
  message.set_max_steps(training.max_steps);
  message.set_worker_optimizer(training.worker_optimizer);
  message.set_sparse_steps(training.sparse_steps);
  return message;
}

absl::StatusOr<Training> FromProto(const v1::Training& message) {
  Training training{.round = FromProto(message.round()),
                    .clip_norm = message.clip_norm(),
                    .max_steps = message.max_steps(),
                    .worker_optimizer = message.worker_optimizer(),
                    .sparse_steps = message.sparse_steps()};
  GW_ASSIGN_OR_RETURN(training.groups, FromProto(message.groups()));
  if (message.has_max_staleness()) training.max_staleness = message.max_staleness();
  return training;
}

v1::RoundRecord ToProto(const RoundRecord& record) {
  v1::RoundRecord message;
  message.set_number(record.number);
  *message.mutable_closed_at() = ToProto(record.closed_at);
  *message.mutable_duration() = ToProto(record.duration);
  message.mutable_workers()->Add(record.workers.begin(), record.workers.end());
  message.set_total_weight(record.total_weight);
  message.mutable_metrics()->insert(record.metrics.begin(), record.metrics.end());
  if (record.gradient_norm) message.set_gradient_norm(*record.gradient_norm);
  message.set_summed_on_arrival(record.summed_on_arrival);
  message.mutable_partial_workers()->Add(record.partial_workers.begin(),
                                         record.partial_workers.end());
  message.mutable_weights()->Add(record.weights.begin(), record.weights.end());
  message.mutable_norms()->Add(record.norms.begin(), record.norms.end());
  message.mutable_outliers()->Add(record.outliers.begin(), record.outliers.end());
  return message;
}

RoundRecord FromProto(const v1::RoundRecord& message) {
  RoundRecord record{.number = message.number(),
                     .closed_at = FromProto(message.closed_at()),
                     .duration = FromProto(message.duration()),
                     .workers = ToVector(message.workers()),
                     .total_weight = message.total_weight(),
                     .metrics = {message.metrics().begin(), message.metrics().end()},
                     .summed_on_arrival = message.summed_on_arrival(),
                     .partial_workers = ToVector(message.partial_workers()),
                     .weights = {message.weights().begin(), message.weights().end()},
                     .norms = {message.norms().begin(), message.norms().end()},
                     .outliers = ToVector(message.outliers())};
  if (message.has_gradient_norm()) record.gradient_norm = message.gradient_norm();
  return record;
}

}  // namespace gradwire::wire
