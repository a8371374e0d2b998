// A plan says which of a model's tensors the optimizer steps, and in which parameter group. Trainer
// makes one when the model is configured, and again after each push.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/training.h"
#include "server/runtime/shared_bundle.h"

namespace gradwire::server {

// Training settings, resolved against one layout of a model.
struct Plan {
  // A parameter's index in `layout`, and the index of its group in `training.groups`.
  struct Stepped {
    uint32_t tensor;
    uint32_t group;

    bool operator==(const Stepped&) const = default;
  };

  // Fails if a group names a tensor that is missing or cannot be stepped.
  static absl::StatusOr<Plan> Make(Training training, std::shared_ptr<const Layout> layout);
  // Returns the same settings resolved against a newly pushed layout. Names that cannot be stepped
  // in that layout are ignored, but stay in the settings in case a later push restores them.
  Plan For(std::shared_ptr<const Layout> pushed) const;

  // Returns the tensor's index in `parameters`, or nullopt if it is not stepped.
  std::optional<size_t> ParameterOf(uint32_t tensor) const { return parameter_of[tensor]; }
  // Returns null for a tensor that is not stepped.
  const Algorithm* AlgorithmOf(uint32_t tensor) const;
  // Returns true if rounds change the tensor: it is a parameter, a reducible buffer, or an alias of
  // either.
  bool Changes(uint32_t tensor) const;
  // Returns text such as "AdamW on the server".
  std::string DescribeOptimizer() const;
  // Describes how `other` differs in the settings on which all workers must agree: the round
  // policy, the grouping and the algorithms. Returns "" if there is no such difference.
  std::string ConflictWith(const Plan& other) const;

  Training training;
  std::shared_ptr<const Layout> layout;
  // The stepped tensors, in the layout's order.
  std::vector<Stepped> parameters;
  // For each tensor of the layout, its index in `parameters` if it is stepped.
  std::vector<std::optional<uint32_t>> parameter_of;
};

}  // namespace gradwire::server
