#include <algorithm>

#include "client/cpp/exchange.h"
#include "common/base/text.h"
#include "gradwire/client.h"

namespace gradwire {
namespace {

// Each brings the shards that are behind up to those that were ahead. More than one is rare.
constexpr int kMostCatchUps = 4;

class AllReduceCall {
 public:
  AllReduceCall(internal::Shards& shards, std::string_view group, const AllReduceOptions& options)
      : shards_(shards), group_(group), options_(options), destination_(shards.first().pool()) {}

  absl::StatusOr<Reduced> Run(std::span<const TensorView> tensors) {
    absl::StatusOr<Reduced> reduced = Reduce(tensors);
    if (feeds_back())
      memory().residuals.Note(reduced.ok() ? std::optional(reduced->outcome) : std::nullopt);
    return reduced;
  }

 private:
  using Exchanges = internal::Exchanges<v1::AllReduceRequest, v1::AllReduceResponse>;

  absl::StatusOr<Reduced> Reduce(std::span<const TensorView> tensors) {
    internal::Outgoing outgoing({.compression = options_.compression,
                                 .shards = shards_.size(),
                                 .overlap = options_.round.overlap,
                                 .residuals = feeds_back() ? &memory().residuals : nullptr});
    if (options_.weight != 0) GW_RETURN_IF_ERROR(outgoing.Add(tensors));
    const v1::AllReduceRequest request =
        RequestFor(options_.weight, counts_rounds() ? memory().last_round.load() : 0);
    GW_ASSIGN_OR_RETURN(answers_,
                        Exchange(request, outgoing, [](uint32_t /*shard*/) { return true; }));
    for (const Exchanges::Answer& answer : answers_) results_.push_back(answer.result());
    if (counts_rounds()) GW_RETURN_IF_ERROR(BringLevel());
    Reduced reduced{internal::Join(results_)};
    for (const Exchanges::Answer& answer : answers_) {
      if (answer.tensors->whole().size() == 0) return reduced;
      GW_RETURN_IF_ERROR(CheckSameTensors(*answers_[0].tensors, *answer.tensors, "their results"));
    }
    reduced.tensors = answers_[0].tensors->TakeTensors();
    return reduced;
  }

  internal::GroupMemory& memory() const { return shards_.MemoryOf(group_); }
  bool feeds_back() const {
    return options_.error_feedback && options_.compression == Encoding::kInt8;
  }
  // A tag says which round is meant. Without one, only their numbers tie the shards' rounds
  // together.
  bool counts_rounds() const { return shards_.several() && options_.tag.empty(); }

  v1::AllReduceRequest RequestFor(double weight, uint64_t after_round) const {
    v1::AllReduceRequest request;
    v1::AllReduceHeader& header = *request.mutable_header();
    *header.mutable_contributor() = NewContributor(shards_.first(), weight, options_.metrics);
    *header.mutable_round() = wire::ToProto(options_.round);
    header.set_reply_encoding(
        static_cast<v1::Encoding>(options_.reply_encoding.value_or(options_.compression)));
    header.set_tag(options_.tag);
    header.set_after_round(after_round);
    return request;
  }

  absl::StatusOr<std::vector<Exchanges::Answer>> Exchange(
      const v1::AllReduceRequest& request, internal::Outgoing& outgoing,
      absl::FunctionRef<bool(uint32_t)> takes_part) {
    const auto header_for = [&](uint32_t shard) -> std::optional<v1::AllReduceRequest> {
      if (!takes_part(shard)) return std::nullopt;
      v1::AllReduceRequest named = request;
      named.mutable_header()->set_group(shards_.NameOn(shard, group_));
      return named;
    };
    return Exchanges(shards_, &v1::Reduce::Stub::AllReduce).Run(header_for, outgoing, destination_);
  }

  // A worker who comes as a round closes may be in it on one shard and in the next on another. It
  // then takes an empty seat in the later round on the others too.
  absl::Status BringLevel() {
    std::vector<uint64_t> numbers;
    numbers.reserve(results_.size());
    for (const AllReduceResult& result : results_) numbers.push_back(result.round.number);
    for (int attempt = 0; attempt <= kMostCatchUps; ++attempt) {
      const auto [lowest, highest] = std::ranges::minmax(numbers);
      memory().last_round = highest;
      if (lowest == highest) return absl::OkStatus();
      internal::Outgoing nothing({.shards = shards_.size()});
      GW_ASSIGN_OR_RETURN(std::vector<Exchanges::Answer> later,
                          Exchange(RequestFor(0, highest - 1), nothing,
                                   [&](uint32_t shard) { return numbers[shard] < highest; }));
      for (uint32_t shard = 0; shard < shards_.size(); ++shard) {
        if (!later[shard].tensors) continue;
        const RoundRecord round = later[shard].result().round;
        numbers[shard] = round.number;
        // Then all were behind alike, as after a shard's restart, and the earlier result stands.
        if (round.total_weight == 0 && round.workers == results_[shard].round.workers) continue;
        answers_[shard] = std::move(later[shard]);
        results_[shard].round = round;
        if (round.total_weight == 0) return OutOfStep();
      }
    }
    return OutOfStep();
  }

  absl::Status OutOfStep() const {
    return Error(Reason::kShardsDiffer, "the shards of group ", Quoted(group_),
                 " gave the results of different rounds: try again, or give each round a tag");
  }

  internal::Shards& shards_;
  const std::string_view group_;
  const AllReduceOptions& options_;
  internal::Destination destination_;
  std::vector<Exchanges::Answer> answers_;
  std::vector<AllReduceResult> results_;
};

}  // namespace

absl::StatusOr<Reduced> Client::AllReduce(std::string_view group,
                                          std::span<const TensorView> tensors,
                                          const AllReduceOptions& options) const {
  if (options.round.size == 0) GW_RETURN_IF_ERROR(StayIn(group));
  return AllReduceCall(*shards_, group, options).Run(tensors);
}

}  // namespace gradwire
