// Team, which makes several processes one worker. Each of these ranks moves only its own share of
// the tensors. Get one from Client::NewTeam.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradwire/membership.h"
#include "gradwire/optimizer.h"

namespace gradwire {

struct PushOptions;

// Options for Client::NewTeam.
struct TeamOptions {
  uint32_t rank = 0;
  // Sends `message` to all the ranks, and returns the message of each in the order of their ranks,
  // as MPI_Allgatherv does.
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string& message)> gather;
  // The encoding of a step's gradients and of its weights.
  Encoding compression = Encoding::kNone;
};

// One rank of a team, on one server. Every rank must make the same calls in the same order, and
// then gets the same results and errors. Only rank 0's options apply. Not thread-safe.
//
// A share is a view whose `spec.part` says which elements of the whole tensor it holds. The ranks
// list the same tensors, and their shares must leave no gap. Only rank 0 sends a tensor that has no
// `part`, or its writes, and every rank receives all of it.
class Team {
 public:
  // These work like the Client methods of the same names. PullInto fills only the tensors named.
  absl::StatusOr<PushResult> Push(std::string_view model, std::span<const TensorView> shares,
                                  const PushOptions& options);
  absl::StatusOr<ModelInfo> PullInto(std::string_view model,
                                     std::span<const MutableTensorView> shares);
  // The team is a member, under rank 0's name, only while every rank holds its Membership.
  absl::StatusOr<Membership> JoinModel(std::string_view model);

  // Sends one contribution to a configured model, and overwrites `weights` with the reply. `held`
  // describes the version that the gradients were computed on, as the last call returned it. A
  // weight that any rank has changed since that call goes with the step, as a write.
  absl::StatusOr<StepResult> Step(const ModelInfo& held, std::span<const TensorView> gradients,
                                  std::span<const MutableTensorView> weights,
                                  const StepOptions& options = {});

 private:
  friend class Client;
  class State;

  explicit Team(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace gradwire
