// Implements Client::AllReduce: sends the tensors to a round on every shard, merges the results,
// and keeps the group's step number and error feedback up to date.
#include <algorithm>

#include "client/cpp/exchange.h"
#include "client/cpp/nan_spreader.h"
#include "common/base/text.h"
#include "common/codec/checksum.h"
#include "common/wire/chunks.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

uint64_t ChecksumOf(std::span<const TensorView> tensors) {
  uint64_t checksum = 0;
  for (const TensorView& tensor : tensors) checksum = gradwire::ChecksumOf(tensor.bytes, checksum);
  return checksum;
}

// Returns true if the server rejected the call outright, so that it did not use up a step number.
bool IsRefusal(const absl::Status& status) {
  const std::optional<Reason> reason = ReasonOf(status);
  return reason && reason != Reason::kRoundTimedOut && reason != Reason::kShardsDiffer &&
         reason != Reason::kShuttingDown && reason != Reason::kIdle && reason != Reason::kTooOld &&
         reason != Reason::kBadToken;
}

// The state of one call to Client::AllReduce.
class AllReduceCall {
 public:
  AllReduceCall(internal::Shards& shards, std::string_view group, const AllReduceOptions& options)
      : shards_(shards), group_(group), options_(options), destination_(shards.first().pool()) {}

  absl::StatusOr<Reduced> Run(std::span<const TensorView> tensors) {
    internal::StepCounter& steps = state().steps;
    if (has_step()) place_ = steps.Next([&] { return ChecksumOf(tensors); });
    absl::StatusOr<Reduced> reduced = Reduce(tensors);
    if (has_step()) {
      if (reduced.ok()) {
        steps.NoteResult(HighestStep());
      } else if (ReasonOf(reduced.status()) == Reason::kResultGone) {
        steps.NoteGone(place_.step);
      } else if (!IsRefusal(reduced.status())) {
        steps.NoteUnanswered(ChecksumOf(tensors));
      }
    }
    if (feeds_back())
      state().residuals.Note(reduced.ok() ? std::optional(reduced->outcome) : std::nullopt);
    return reduced;
  }

 private:
  using Exchanges = internal::AllReduceExchanges;

  absl::StatusOr<Reduced> Reduce(std::span<const TensorView> tensors) {
    internal::NanSpreader nans;
    internal::Outgoing outgoing({.compression = options_.compression,
                                 .shards = shards_.size(),
                                 .overlap = options_.round.overlap,
                                 .residuals = feeds_back() ? &state().residuals : nullptr});
    if (options_.weight != 0)
      GW_RETURN_IF_ERROR(outgoing.Add(nans.Spread(tensors, shards_.size())));
    const v1::AllReduceRequest request = RequestFor(options_.weight, place_);
    GW_ASSIGN_OR_RETURN(answers_,
                        Exchange(request, outgoing, [](uint32_t /*shard*/) { return true; }));
    results_ = Exchanges::ResultsOf(answers_);
    if (has_step() && options_.round.size != 1) GW_RETURN_IF_ERROR(AlignShardSteps());
    Reduced reduced{internal::MergeShards(results_, /*of_step=*/false)};
    GW_ASSIGN_OR_RETURN(reduced.tensors, Exchanges::TakeTensors(answers_));
    return reduced;
  }

  internal::GroupState& state() const { return shards_.GroupStateFor(group_); }
  bool feeds_back() const {
    return options_.compression == Encoding::kTopK ||
           (options_.error_feedback && options_.compression == Encoding::kInt8);
  }
  bool has_step() const { return options_.tag.empty(); }

  static uint64_t StepOf(const Exchanges::Answer& answer) { return answer.last.result().step(); }
  uint64_t HighestStep() const { return StepOf(*std::ranges::max_element(answers_, {}, StepOf)); }

  v1::AllReduceRequest RequestFor(double weight, internal::StepCounter::Place place) const {
    v1::AllReduceRequest request;
    v1::AllReduceHeader& header = *request.mutable_header();
    *header.mutable_contributor() = NewContributor(shards_.first(), weight, options_.metrics);
    *header.mutable_round() = wire::ToProto(options_.round);
    header.set_reply_encoding(wire::AskFor(options_.reply_encoding.value_or(options_.compression)));
    header.set_tag(options_.tag);
    header.set_step(place.step);
    header.set_joining(place.joining);
    return request;
  }

  absl::StatusOr<std::vector<Exchanges::Answer>> Exchange(
      const v1::AllReduceRequest& request, internal::Outgoing& outgoing,
      absl::FunctionRef<bool(uint32_t)> takes_part) {
    const auto header_for = [&](uint32_t shard) -> std::optional<v1::AllReduceRequest> {
      if (!takes_part(shard)) return std::nullopt;
      v1::AllReduceRequest named = request;
      named.mutable_header()->set_group(shards_.NameOnShard(shard, group_));
      return named;
    };
    auto calls = std::make_shared<Exchanges>(shards_, "Reduce/AllReduce");
    GW_ASSIGN_OR_RETURN(auto answers, calls->Run(header_for, outgoing, destination_));
    calls->EndSending();
    internal::GroupState& remembered = state();
    absl::MutexLock lock(remembered.ending);
    remembered.last_calls = std::move(calls);
    return answers;
  }

  // Makes all shards' answers belong to the same step. A worker that joins just as a round closes
  // may be in that round on one shard and in the next round on another. On the shards where it is
  // behind, it then contributes to the later round with weight 0, to get that round's result.
  absl::Status AlignShardSteps() {
    const uint64_t highest = HighestStep();
    const auto is_behind = [&](uint32_t shard) { return StepOf(answers_[shard]) < highest; };
    if (std::ranges::count(answers_, highest, StepOf) == std::ssize(answers_))
      return absl::OkStatus();
    internal::Outgoing nothing({.shards = shards_.size()});
    GW_ASSIGN_OR_RETURN(std::vector<Exchanges::Answer> later,
                        Exchange(RequestFor(0, {highest, false}), nothing, is_behind));
    for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
      if (!later[shard].tensors) continue;
      const RoundRecord round = later[shard].result().round;
      // If the later round has the same workers and no weight, all of them were equally behind, as
      // after a shard's restart. The earlier result is then the right one.
      if (round.total_weight == 0 && round.workers == results_[shard].round.workers) continue;
      answers_[shard] = std::move(later[shard]);
      results_[shard].round = round;
      if (round.total_weight > 0) continue;
      return Error(Reason::kShardsDiffer, "the shards of group ", Quoted(group_),
                   " gave the results of different rounds: try again, or give each round a tag");
    }
    return absl::OkStatus();
  }

  internal::Shards& shards_;
  const std::string_view group_;
  const AllReduceOptions& options_;
  internal::Destination destination_;
  internal::StepCounter::Place place_{0, false};
  std::vector<Exchanges::Answer> answers_;
  std::vector<AllReduceResult> results_;
};

}  // namespace

absl::StatusOr<Reduced> Client::AllReduce(std::string_view group,
                                          std::span<const TensorView> tensors,
                                          const AllReduceOptions& options) const {
  if (options.round.size == 0) GW_RETURN_IF_ERROR(EnsureGroupMembership(group));
  return AllReduceCall(*shards_, group, options).Run(tensors);
}

}  // namespace gradwire
