#include "server/rpc/exchanges.h"

#include "common/tensor/bundle_writer.h"
#include "common/wire/chunks.h"
#include "common/wire/messages.h"
#include "common/wire/training_messages.h"
#include "server/reduce/training/sparse_steps.h"
#include "server/reduce/upload/admission.h"
#include "server/rpc/sender.h"
#include "server/rpc/state_calls.h"
#include "server/rpc/upload.h"

namespace gradwire::server {
namespace {

absl::StatusOr<Contributor> ContributorOf(const v1::Contributor& message) {
  GW_ASSIGN_OR_RETURN(RequestId request,
                      RequestIdOf(message.worker(), message.request_id(), message.attempt()));
  return Contributor{std::move(request),
                     message.has_weight() ? message.weight() : 1,
                     {message.metrics().begin(), message.metrics().end()}};
}

void ObserveStaleness(CallMetrics& metrics, const Model& model, uint64_t base) {
  const SnapshotPtr current = model.current();
  if (current && base > 0 && base <= current->info.version.number)
    metrics.staleness.Observe(static_cast<double>(current->info.version.number - base));
}

Task<absl::StatusOr<Answer>> AwaitAnswer(Call& call, AnswerFuture future) {
  const Time began = Clock::now();
  absl::StatusOr<Answer> answer = co_await call.Wait(std::move(future));
  call.metrics().round_wait.Observe(Seconds(Clock::now() - began).count());
  co_return answer;
}

absl::StatusOr<Admission> Admit(Backend& backend, const v1::StepHeader& header, Caller caller) {
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer,
                      ConfiguredTrainer(backend, header.model(), header.model_id()));
  ObserveStaleness(backend.calls.metrics(), trainer->model(), header.base().number());
  caller.reply = static_cast<Reply>(header.reply());
  if (!header.provisional()) caller.takes_rows = wire::ToVector(header.takes_rows());
  caller.base = wire::VersionIf(header.has_base(), header.base());
  caller.takes_deltas = header.takes_deltas() && header.base().number() > 0 &&
                        header.reply_encoding() == v1::ENCODING_UNSPECIFIED;
  if (caller.takes_deltas) caller.takes_rows.clear();
  Contribution contribution{.seniority = header.seniority(),
                            .schedule = {header.schedule().begin(), header.schedule().end()},
                            .provisional = header.provisional()};
  GW_ASSIGN_OR_RETURN(contribution.who, ContributorOf(header.contributor()));
  GW_ASSIGN_OR_RETURN(contribution.groups, wire::FromProto(header.groups()));
  return trainer->Admit(std::move(contribution), std::move(caller));
}

absl::StatusOr<Admission> AdmitWorkerStep(Backend& backend, const v1::AllReduceHeader& header,
                                          Contributor who, Caller caller) {
  const v1::WorkerStep& step = header.worker_step();
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Trainer> trainer,
                      ConfiguredTrainer(backend, step.model(), step.model_id()));
  Contribution contribution{.who = std::move(who),
                            .seniority = step.seniority(),
                            .schedule = {step.schedule().begin(), step.schedule().end()},
                            .checksum = step.checksum()};
  return trainer->AdmitWorkerStep(header.step(), std::move(contribution), std::move(caller));
}

absl::StatusOr<Admission> Admit(Backend& backend, const v1::AllReduceHeader& header,
                                Caller caller) {
  GW_ASSIGN_OR_RETURN(Contributor who, ContributorOf(header.contributor()));
  if (header.has_worker_step())
    return AdmitWorkerStep(backend, header, std::move(who), std::move(caller));
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Group> group,
                      backend.reducers.FindGroup(header.group()));
  Group::Order order{header.tag(),
                     wire::FromProto(header.round()),
                     header.after_round(),
                     {header.step(), header.joining(), who.is_retry}};
  return group->Admit(std::move(order), {.who = std::move(who)}, std::move(caller));
}

// Reads the tensors' specs, and waits for the memory that they need.
Task<absl::StatusOr<UploadStager>> BeginUpload(Call& call, Upload& upload, Admission admission) {
  Contribution& contribution = admission.contribution;
  GW_CO_ASSIGN_OR_RETURN(
      contribution.sent.layout,
      co_await upload.ReadSpecs(*admission.account, std::move(admission.expected_layout)));
  GW_CO_ASSIGN_OR_RETURN(const uint64_t bytes, admission.accept_specs(admission));
  // Rows are summed before the round's first slice, and a team's shares have arrived already.
  if (contribution.sent.layout->has_sparse() || upload.is_of_shares()) admission.overlap.reset();
  if (contribution.provisional && !(admission.overlap && contribution.counts())) {
    co_return Error(Reason::kInvalidRequest,
                    "a provisional contribution needs a model with overlap and a weight above 0, "
                    "and cannot have writes, sparse tensors or a team: send an ordinary one");
  }
  const Time began = Clock::now();
  GW_CO_ASSIGN_OR_RETURN(contribution.reservation,
                         co_await upload.Reserve(*admission.account, bytes, Claimant::kUpload,
                                                 "the contribution of " + contribution.who.worker));
  call.metrics().memory_wait.Observe(Seconds(Clock::now() - began).count());
  const Buffer in_place =
      upload.is_shared() && !admission.needs_own_copy && UploadStager::CanStageInPlace(contribution)
          ? upload.AllocateInPlace(contribution.reservation, contribution.sent.layout->wire_bytes())
          : nullptr;
  co_return UploadStager(std::move(contribution), std::move(admission.seat), admission.overlap,
                         in_place);
}

// Reports an overlapped upload's progress, and pauses it while it is far ahead of the slowest one.
Task<absl::Status> KeepPace(Call& call, UploadStager& stager) {
  stager.Report();
  while (stager.Paused(call.waker())) GW_CO_RETURN_IF_ERROR(co_await call.SleepInReader());
  co_return absl::OkStatus();
}

// Reads the message that follows the last chunk of a provisional contribution.
Task<absl::Status> ReceiveConfirmation(StepCall& call, UploadStager& stager) {
  stager.Report();
  GW_CO_ASSIGN_OR_RETURN(const bool more, co_await call.Read());
  if (!more || !call.request().has_confirmation()) {
    co_return Error(Reason::kIncompleteUpload,
                    "no confirmation followed the provisional contribution, so it was not counted: "
                    "send one after the last chunk");
  }
  const auto& metrics = call.request().confirmation().metrics();
  co_return stager.Confirm({metrics.begin(), metrics.end()});
}

// Reads the contribution's bytes into `stager`.
template <typename CallType>
Task<absl::Status> Receive(CallType& call, Upload upload, UploadStager stager) {
  const auto stage = [&](const Run& run) {
    stager.Stage(run, upload.stated_peak());
    return absl::OkStatus();
  };
  std::function<Task<absl::Status>()> between_chunks;
  if (stager.overlaps()) between_chunks = [&] { return KeepPace(call, stager); };
  GW_CO_RETURN_IF_ERROR(
      co_await upload.ReadBytes(stager.layout(), stage, std::move(between_chunks)));
  if constexpr (std::is_same_v<CallType, StepCall>) {
    if (stager.is_provisional()) co_return co_await ReceiveConfirmation(call, stager);
  }
  co_return stager.Finish();
}

template <typename Result>
void SetResult(Call& call, const Answer& answer, Result& result) {
  const Disposition disposition = answer.FinalDisposition();
  call.metrics().Count(disposition.outcome);
  result.set_outcome(static_cast<v1::Outcome>(disposition.outcome));
  result.set_reason(disposition.reason);
  if (answer.round) *result.mutable_round() = wire::ToProto(*answer.round);
  if constexpr (std::is_same_v<Result, v1::StepResult>) {
    *result.mutable_model() = wire::ToProto(*answer.model);
  } else if (answer.agreement) {
    result.set_checksum(answer.agreement->checksum);
    result.mutable_schedule()->insert(answer.agreement->schedule.begin(),
                                      answer.agreement->schedule.end());
  }
}

// Returns a function that tells the group that the worker has received this result, and so will not
// ask for it again.
std::function<void()> MakeReceivedCallback(Backend& backend, const v1::AllReduceHeader& header,
                                           const Answer& answer) {
  std::weak_ptr<Group> group;
  if (const auto found = backend.reducers.FindGroup(header.group()); found.ok())
    group = (*found)->weak_from_this();
  return [group, worker = header.contributor().worker(), round = answer.round->number] {
    if (const std::shared_ptr<Group> alive = group.lock())
      alive->kept().NoteReceived(worker, round);
  };
}

// Serves one exchange, whose header has just been read. For an all-reduce, sets `on_received` to a
// function that must be called once the client is known to have received the answer.
template <typename CallType>
Task<absl::Status> ServeExchange(Backend& backend, CallType& call,
                                 std::function<void()>& on_received) {
  const auto header = std::move(*call.request().mutable_header());
  AnswerFuture future;
  constexpr bool kIsStep = std::is_same_v<CallType, StepCall>;
  // A step may send two tensors for each of the model's: its gradient, and values that the worker
  // has written to it.
  Upload upload(backend, call, (kIsStep ? 2 : 1) * backend.max_tensors);
  upload.Allow(SparseForm::kRows);
  upload.Allow(SparseForm::kTopK);
  GW_CO_ASSIGN_OR_RETURN(Admission admission, Admit(backend, header, Caller{future.promise()}));
  if (kIsStep && backend.tokens != nullptr) {
    // Ask when the contribution takes its seat, because the token may change during the upload.
    admission.seat = [&call, seat = std::move(admission.seat)](Contribution staged) mutable {
      staged.contributes_only = !call.MayWrite();
      seat(std::move(staged));
    };
  }
  GW_CO_ASSIGN_OR_RETURN(UploadStager stager,
                         co_await BeginUpload(call, upload, std::move(admission)));
  const bool overlaps = stager.overlaps();
  if (overlaps) {
    call.StartConcurrentReader(Receive(call, std::move(upload), std::move(stager)));
  } else {
    GW_CO_RETURN_IF_ERROR(co_await Receive(call, std::move(upload), std::move(stager)));
  }
  GW_CO_ASSIGN_OR_RETURN(Answer answer, co_await AwaitAnswer(call, std::move(future)));
  const auto set_result = [&] {
    SetResult(call, answer, *call.response().mutable_result());
    if constexpr (!kIsStep) {
      if (header.step() > 0) call.response().mutable_result()->set_step(answer.step);
      // A worker that steps shows what it has received by the version that it holds next.
      if (!header.has_worker_step()) on_received = MakeReceivedCallback(backend, header, answer);
    }
  };
  if (!answer.tensors) {
    GW_CO_RETURN_IF_ERROR(co_await call.AwaitReading());
    set_result();
    co_return co_await call.Write();
  }
  if (answer.deltas) {
    const auto found = std::exchange(answer.deltas, nullptr)();
    GW_CO_ASSIGN_OR_RETURN(const std::shared_ptr<SharedBundle> deltas, co_await call.Wait(found));
    if (deltas) answer.tensors = WithDeltas(*std::move(answer.tensors), deltas->contents());
  }
  if (overlaps)
    answer.tensors->chunk_bytes = OverlapChunkBytes(wire::FromProto(header.reply_encoding()));
  if constexpr (kIsStep) call.response().set_version_number(answer.model->version.number);
  Sender sender(backend, call, *answer.tensors, header.reply_encoding());
  co_return co_await sender.SendTo(call, set_result);
}

template <typename CallType>
Task<absl::Status> ServeExchanges(Backend& backend, CallType& call) {
  std::function<void()> on_received;
  for (bool first = true;; first = false) {
    GW_CO_ASSIGN_OR_RETURN(const bool more, co_await ReadHeader(call, first));
    if (!more) {
      // A lost connection also looks like the end of the client's stream, so the last answer counts
      // as received only if the call finishes cleanly.
      call.WhenEndedWell(std::move(on_received));
      co_return absl::OkStatus();
    }
    if (on_received) std::exchange(on_received, nullptr)();
    GW_CO_RETURN_IF_ERROR(co_await ServeExchange(backend, call, on_received));
  }
}

}  // namespace

Task<absl::Status> ServeStep(Backend& backend, StepCall& call) {
  return ServeExchanges(backend, call);
}

Task<absl::Status> ServeAllReduce(Backend& backend, AllReduceCall& call) {
  return ServeExchanges(backend, call);
}

}  // namespace gradwire::server
