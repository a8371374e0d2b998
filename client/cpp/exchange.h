// Runs exchanges for Optimizer::Step and Client::AllReduce. In an exchange, a worker uploads its
// contribution to a round and downloads the result, over a bidirectional stream to each shard.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "client/cpp/errors.h"
#include "client/cpp/incoming.h"
#include "client/cpp/outgoing.h"
#include "client/cpp/shards.h"
#include "common/wire/chunks.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"

namespace gradwire::internal {

// Returns the message that identifies a new contribution, with a fresh request id.
inline v1::Contributor NewContributor(Connection& connection, double weight,
                                      const Metrics& metrics) {
  v1::Contributor contributor;
  connection.Identify(contributor);
  contributor.set_weight(weight);
  contributor.mutable_metrics()->insert(metrics.begin(), metrics.end());
  return contributor;
}

// Returns the first message of a step to one shard, for gradients that were computed on `held`.
// `step.reply` takes the place of `reply` if it is set.
inline v1::StepRequest NewStepRequest(const Shards& shards, uint32_t shard, const ModelInfo& held,
                                      const v1::Contributor& contributor, const StepOptions& step,
                                      Reply reply, Encoding reply_encoding) {
  v1::StepRequest request;
  v1::StepHeader& header = *request.mutable_header();
  header.set_model(shards.NameOnShard(shard, held.name));
  header.set_model_id(shards.IdOn(shard, held.id));
  *header.mutable_contributor() = contributor;
  *header.mutable_base() = wire::ToProto(shards.VersionOn(shard, held.version));
  header.set_reply(static_cast<v1::Reply>(step.reply.value_or(reply)));
  header.set_reply_encoding(wire::AskFor(reply_encoding));
  *header.mutable_groups() = wire::ToProto(step.groups);
  header.mutable_schedule()->insert(step.schedule.begin(), step.schedule.end());
  return request;
}

// A Step or AllReduce stream to one server. The stream is reused for consecutive exchanges, and is
// reopened after one fails. Not thread-safe.
template <typename Request, typename Response>
class ExchangeStream {
 public:
  ExchangeStream(Connection& connection, CancelScope& scope, std::string_view method)
      : connection_(connection), scope_(scope), method_(method) {}

  // Half-closes the stream, which tells the server that the last reply arrived in full and that no
  // further exchange follows.
  void EndSending() {
    if (call_) call_->EndSending();
  }

  // Waits for the end of a stream that has been half-closed.
  void Finish() {
    if (call_) call_->Finish().IgnoreError();
  }

  // Runs one exchange, with no retries: sends `header` and this shard's part of `outgoing`, and
  // passes the reply's chunks to `incoming`. Returns the last response, which holds the result.
  // With overlap, a second thread sends while this one receives.
  absl::StatusOr<Response> Run(Request header, Outgoing& outgoing, uint32_t shard,
                               Incoming& incoming) {
    Call& call = call_ ? *call_ : call_.emplace(connection_, method_, &scope_);
    absl::Status sent;
    const auto send = [&] {
      sent = outgoing.WriteTo(call, header, connection_.pool(), shard);
      if (!sent.ok()) call.Cancel();
    };
    std::jthread sender;
    if (outgoing.overlaps()) {
      sender = std::jthread(send);
    } else {
      send();
    }
    absl::Status received;
    incoming.expand_packed();
    if constexpr (std::is_same_v<Response, v1::StepResponse>) {
      incoming.find_checksums();
      incoming.write_rows();
    }
    for (Response response; received.ok() && call.Read(response); response.Clear()) {
      if constexpr (std::is_same_v<Response, v1::StepResponse>) {
        if (response.version_number() > 0) incoming.set_version(response.version_number());
      }
      if (response.has_chunk()) {
        received = incoming.Add(response.chunk());
        response.mutable_chunk()->Clear();
      }
      if (received.ok() && response.has_result()) return response;
    }
    if (!received.ok()) call.Cancel();
    sender = {};
    sent.Update(received);
    sent.Update(call.Finish());
    call_.reset();
    return sent.ok() ? EndedEarly() : sent;
  }

 private:
  Connection& connection_;
  CancelScope& scope_;
  const std::string_view method_;
  std::optional<Call> call_;
};

// Runs an exchange on all shards in parallel, with one ExchangeStream each. Not thread-safe.
template <typename Request, typename Response>
class Exchanges {
 public:
  // One shard's reply: its last response, which holds the result, and the tensors that it sent.
  struct Answer {
    Response last;
    std::unique_ptr<Incoming> tensors;

    AllReduceResult result() const {
      return {static_cast<Outcome>(last.result().outcome()), last.result().reason(),
              wire::FromProto(last.result().round())};
    }
  };

  // `method` is "Reduce/Step" or "Reduce/AllReduce".
  Exchanges(const Shards& shards, std::string_view method) : shards_(shards), method_(method) {}

  void EndSending() {
    for (auto& stream : streams_) stream.EndSending();
  }

  // Runs one exchange, with retries, and returns an Answer for each shard. A shard for which
  // `header_for` returns nullopt is skipped, and its Answer has null `tensors`.
  absl::StatusOr<std::vector<Answer>> Run(
      absl::FunctionRef<std::optional<Request>(uint32_t)> header_for, Outgoing& outgoing,
      Destination& destination) {
    if (streams_.empty()) scope_ = std::make_unique<CancelScope>();
    while (streams_.size() < shards_.size())
      streams_.emplace_back(shards_[streams_.size()], *scope_, method_);
    std::vector<Answer> answers(shards_.size());
    const auto exchange = [&](uint32_t shard) {
      std::optional<Request> header = header_for(shard);
      if (!header) return absl::OkStatus();
      Answer& answer = answers[shard];
      return Retries(shards_[shard], scope_.get()).Run([&] {
        answer.tensors = std::make_unique<Incoming>(destination, Shard{shard, shards_.size()});
        absl::StatusOr<Response> last =
            streams_[shard].Run(*header, outgoing, shard, *answer.tensors);
        MarkAsRetry(*header);
        GW_ASSIGN_OR_RETURN(answer.last, std::move(last));
        return absl::OkStatus();
      });
    };
    // A failure on one shard cancels the other shards' calls, which would otherwise wait for rounds
    // that this worker can no longer finish.
    absl::Status status = shards_.ForEach(exchange, scope_.get());
    if (status.ok()) return answers;
    streams_.clear();
    return status;
  }

  // Returns each shard's outcome and round, for MergeShards.
  static std::vector<AllReduceResult> ResultsOf(const std::vector<Answer>& answers) {
    std::vector<AllReduceResult> results(answers.size());
    std::ranges::transform(answers, results.begin(), &Answer::result);
    return results;
  }

  // Returns the tensors of an all-reduce's answers, or none if any shard skipped its round.
  static absl::StatusOr<std::vector<Tensor>> TakeTensors(const std::vector<Answer>& answers) {
    std::vector<const Incoming*> replies;
    for (const Answer& answer : answers) {
      const Incoming& reply = *replies.emplace_back(answer.tensors.get());
      if (reply.whole().size() == 0 && reply.rows().empty()) return std::vector<Tensor>();
      GW_RETURN_IF_ERROR(CheckSameTensors(*replies[0], reply, "their results"));
    }
    GW_ASSIGN_OR_RETURN(const std::vector<Tensor> rows, MergeRows(replies));
    std::vector<Tensor> tensors = answers[0].tensors->TakeTensors();
    tensors.insert(tensors.end(), rows.begin(), rows.end());
    return tensors;
  }

 private:
  const Shards& shards_;
  const std::string_view method_;
  std::unique_ptr<CancelScope> scope_;
  std::deque<ExchangeStream<Request, Response>> streams_;
};

using StepExchanges = Exchanges<v1::StepRequest, v1::StepResponse>;
using AllReduceExchanges = Exchanges<v1::AllReduceRequest, v1::AllReduceResponse>;

}  // namespace gradwire::internal
