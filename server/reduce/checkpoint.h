// What is kept of a model across a restart. server/storage keeps it.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradwire/server_status.h"
#include "server/reduce/aggregator.h"
#include "server/reduce/answer.h"
#include "server/weights/model.h"

namespace gradwire::server {

struct Checkpoint {
  Model::Saved model;
  std::vector<LazyTensor> weights;
  std::vector<LazyTensor> optimizer;
  std::optional<Training> training;
  // Was to take over when the open round ended.
  std::optional<Training> next_training;
  std::vector<RecordPtr> history;
  std::vector<std::pair<std::string, Counted>> counted;
};

// They share the bundle's memory.
std::vector<LazyTensor> LazyTensorsOf(const Bundle& bundle);
absl::StatusOr<std::shared_ptr<const Layout>> LayoutOf(std::span<const LazyTensor> tensors);

class Keeper {
 public:
  virtual ~Keeper() = default;

  // Makes the disk hold what the server now has under this name, be that no model at all.
  virtual Future<absl::StatusOr<SavedModel>> Save(const std::string& model) = 0;
  // Fills in what is saved of the model, and why not more.
  virtual void Describe(ModelStatus& status) const = 0;
};

}  // namespace gradwire::server
