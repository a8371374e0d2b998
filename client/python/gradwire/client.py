"""The `Client` class, which has a method for each thing that a worker can ask of the server.

`gradwire.connect` creates a client. docs/python.md is the guide to using one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from gradwire._services import (
    all_reduce_tensors,
    merge_shards,
    recovery,
    reports,
    team_weights,
    weights_calls,
)
from gradwire._services.all_reduce import AllReduce, GroupState
from gradwire._services.configure import check_topk
from gradwire._services.membership import Membership
from gradwire._services.options import LocalStepsOptions, PullOptions, TrainingOptions
from gradwire._services.puller import Order
from gradwire._services.queue import Queue
from gradwire._services.replay import Replay
from gradwire._services.sent_copies import SentCopies
from gradwire._services.shards import Shards
from gradwire._services.subscription import Subscription
from gradwire._services.tensor_stream import TensorStream
from gradwire._tensors import extra_state
from gradwire._tensors.convert import (
    Framework,
    Tensors,
    choose_framework,
    is_module,
    new_slot,
    slots_of,
)
from gradwire._tensors.placement import Destination, Into, NewTensors
from gradwire._transport import messages
from gradwire._transport.interface import Divisible
from gradwire._transport.messages import Combine, Compression, build
from gradwire._transport.progress import Progress
from gradwire._transport.weak_set import WeakSet
from gradwire.results import (
    Activity,
    KeptCheckpoint,
    ModelInfo,
    PushResult,
    Reduced,
    RolledBack,
    RoundRecord,
    SavedModel,
    ServerStatus,
    Snapshot,
    TableInfo,
    Version,
)
from gradwire.v1 import data_pb2, reduce_pb2

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from gradwire._torch.local_steps import LocalSteps
    from gradwire._torch.optimizer import Optimizer
    from gradwire._torch.workers.replica import WorkerReplica


class Client:
    """One worker's connection to a server, or to several servers that share models (shards).

    A client is thread-safe. Calls block, and Ctrl-C interrupts them. When the connection is lost, a
    call reconnects and sends its request again; the server never counts a request twice.

    Wherever a method takes tensors, pass a module, or a dict from names to tensors, arrays or
    bytes. For `progress`, pass True to show a progress bar, or a function that takes the number of
    bytes transferred so far and the total.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        # Queues and replays all live on the first shard.
        self._connection = shards[0]
        self._lock = threading.Lock()
        self._groups: dict[str, Membership] = {}
        self._trainees: WeakSet[Optimizer | LocalSteps] = WeakSet()
        self._memories: dict[str, GroupState] = {}
        # The teams that have pushed or pulled DTensors, by their ranks.
        self._teams: dict[Any, Any] = {}
        self._sent = SentCopies()

    @property
    def worker(self) -> str:
        """The name that identifies this worker to the server."""
        return self._connection.worker

    @property
    def transport(self) -> Literal["native", "grpcio"]:
        """What carries the calls: the C++ extension if it is installed, and otherwise grpcio.

        Set $GRADWIRE_TRANSPORT to either name to choose.
        """
        return self._connection.transport.name

    def optimizer(
        self,
        model: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        **options: Unpack[TrainingOptions],
    ) -> Optimizer:
        """Wraps an optimizer, so that each of its steps is taken on the workers' mean gradient.

        The first worker creates the model on the server. Every other worker, including one that
        starts later, loads the server's weights into `module`. Each step contributes this worker's
        gradients to a round, and the model is stepped when the round closes.

        step_on: With "server", the server runs the optimizer and sends back the weights. With
            "workers", it sends back the combined gradient, and each worker's own optimizer steps.
            The default is "server" if the server has the algorithm, and otherwise "workers".
        workers: The number of contributions that closes a round. None makes rounds elastic: they
            wait for one contribution from each current member.
        min_workers: The fewest contributions that may close a round, either once every member has
            contributed or at `timeout`.
        timeout: A round's time limit in seconds, counted from its first contribution. The default
            is 10 minutes.
        sum: Sum the weighted gradients instead of averaging them.
        overlap: Start the exchange during `backward`, and download the new weights while gradients
            are still being uploaded. A worker that is lost during its upload then counts in the
            slices of the model that it had delivered.
        combine: With "median" or "trimmed_mean", each element of the gradient is chosen so that one
            worker of three or more cannot decide it. Each worker has one vote, whatever its weight.
        max_norm: Scale each worker's gradient down to this norm, on the server. With this or with
            `combine`, a vote decides buffers, writes, settings and metrics.
        max_weight: A worker that claims a larger weight counts with this one.
        max_staleness: How many versions behind the server's weights a gradient may be.
        clip_norm: Clip the combined gradient to this norm, as `clip_grad_norm_` does.
        max_steps: End training after this many steps. Every later step has the outcome "finished".
        compression: Send tensors as "fp16", "bf16" or "int8". This applies in both directions,
            unless `reply_encoding` sets another for the weights. With INT8, the rounding error of
            each gradient is added to the next gradient. "topk" sends only the largest elements, in
            both directions, and the others in later steps.
        reply: With "wait", a step waits for its round to close. With "latest" it returns at once
            with the newest weights, and with "none" it returns at once without weights.
        replace: Replace the server's settings with these, instead of checking that they agree.
        metadata, keep_versions: Passed to `push`, if this worker creates the model.
        progress: Report the progress of the first transfer of the weights.
        process_group: Make this group's ranks, which hold the same gradients as under DDP, one
            worker. The ranks of a module with DTensors, as under FSDP2, are one worker without it.
        """
        from gradwire._torch.optimizer import wrap

        self._trainees.add(wrapper := wrap(self._shards, model, module, optimizer, options))
        return wrapper

    def local_steps(
        self,
        model: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        **options: Unpack[LocalStepsOptions],
    ) -> LocalSteps:
        """Sets up training in which each worker takes local steps, and calls `sync` now and then.

        The `optimizer` argument is the outer optimizer, which takes a step at each `sync`: SGD
        with lr=1 gives federated averaging. The options are those of `Client.optimizer`, and the
        two of Streaming DiLoCo:

        fragments: Divides the parameters into this many fragments. Each `sync` sends the next one.
        delay: Makes `sync` return at once. Its result is mixed into the module, half and half,
            after this many more steps of the inner optimizer, or at the next `sync`.
        """
        from gradwire._torch.local_steps import LocalSteps

        self._trainees.add(outer := LocalSteps(self._shards, model, module, optimizer, options))
        return outer

    def all_reduce(
        self,
        group: str,
        tensors: Tensors,
        *,
        workers: int | None = None,
        weight: float = 1.0,
        into: Tensors | None = None,
        sum: bool = False,
        overlap: bool = False,
        combine: Combine = "mean",
        max_norm: float | None = None,
        max_weight: float | None = None,
        min_workers: int | None = None,
        timeout: float | None = None,
        tag: str = "",
        metrics: Mapping[str, Any] | None = None,
        compression: Compression = None,
        reply_encoding: Compression = None,
        error_feedback: bool = False,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> Reduced:
        """Returns the weighted mean, or the sum, of each tensor over the workers in a group.

        A tensor that a worker leaves out, or gives as None, counts as zero. Unless `sum` is set,
        integer tensors get the maximum instead of the mean. A sparse tensor travels as rows, and
        its result is sparse unless some worker sends it dense.

        The client numbers its calls to each group, and the server combines the calls that have the
        same step number. After a timeout, a lost server or Ctrl-C, a call with the same values
        repeats the failed step, and a call with different values is the next step.

        workers: The number of contributions that closes a round. None makes rounds elastic: this
            worker joins the group and stays a member, as if it had called `join`.
        weight: This contribution's share of the result, such as its number of examples.
        into: The tensors to write the result to, which may be `tensors` itself. By default the
            result is in new tensors.
        tag: Combine the calls that have this tag, instead of matching them by step number. A tag
            can be used for only one round.
        error_feedback: With INT8, add each tensor's rounding error to the next tensor of the same
            name sent to this group. Turn it on when the tensors form a series, as gradients do.
            "topk" always does so.

        `Client.optimizer` describes the options for rounds and for compression.
        """
        connection = self._connection
        check_topk(self._shards, overlap, compression, reply_encoding)
        header = build(
            reduce_pb2.AllReduceHeader,
            group=group,
            contributor=messages.contributor(connection.identify(request_id), weight, metrics),
            reply_encoding=messages.ask_for(messages.round_encoding(reply_encoding, compression)),
            round=messages.round_policy(
                workers, min_workers, timeout, sum, overlap, combine, max_norm, max_weight
            ),
            tag=tag,
        )
        encoding = messages.round_encoding(compression)
        if workers is None:
            self.join(group)
        memory = self._memories.setdefault(group, GroupState())
        call = AllReduce(self._shards, header, memory, encoding, error_feedback)
        return all_reduce_tensors.run(call, tensors, into, progress)

    def join(self, group: str) -> Membership:
        """Makes this worker a member of an all-reduce group, so that elastic rounds wait for it.

        The membership lasts until it or the client is closed. A new member starts at the step that
        the other members have reached.
        """
        self._connection.check_open()
        with self._lock:
            if not (group in self._groups and self._groups[group].active):
                if ended := self._groups.pop(group, None):
                    ended._check_not_ousted()
                self._groups[group] = Membership(self._shards, group, "group")
                self._memories.pop(group, None)
            return self._groups[group]

    def register_ddp_hook(
        self,
        group: str,
        module: torch.nn.parallel.DistributedDataParallel,
        *,
        timeout: float | None = None,
        compression: Compression = None,
        overlap: bool = False,
    ) -> None:
        """Makes DistributedDataParallel average gradients on the server. Call it on every rank."""
        from gradwire._torch import ddp

        check_topk(self._shards, overlap, compression)
        workers = ddp.count_ranks(module)
        ddp.register(
            module,
            lambda bucket: self.all_reduce(
                group,
                bucket,
                into=bucket,
                error_feedback=True,
                workers=workers,
                timeout=timeout,
                compression=compression,
                overlap=overlap,
            ),
        )

    def average_optimizer_state(
        self, group: str, optimizer: torch.optim.Optimizer, **options: Any
    ) -> Reduced:
        """Averages the state of the workers' local optimizers, in place.

        Each step count becomes the highest among the workers, and an optimizer that has no state
        yet receives the others' state. The state is never compressed. `options` are passed to
        `all_reduce`.
        """
        from gradwire._torch import flat_state

        state = all_reduce_tensors.Buffers(flat_state.flatten(optimizer))
        reduced = self.all_reduce(group, state, **options)
        flat_state.load(optimizer, reduced)
        return reduced

    def push(
        self,
        model: str,
        tensors: Tensors,
        *,
        expected: Version | int | None = None,
        metadata: Mapping[str, str] | None = None,
        partial: bool = False,
        keep_versions: int | None = None,
        delta: bool = False,
        dtype: torch.dtype | None = None,
        compression: Compression = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> PushResult:
        """Publishes `tensors` as a new version of a model, atomically.

        expected: Publish only if this is the current version; otherwise the result's `accepted` is
            False. With 0, publish only if the model does not exist.
        partial: Add or replace the tensors that are sent, and keep the model's other tensors.
        keep_versions: How many versions remain available to `pull`. A new model keeps 1 by default.
        delta: Send only the elements that differ from this client's last such push, which it keeps
            a host copy of. The result is exact, so this cannot be combined with `compression`.
        dtype: Convert the floating-point tensors to this type first, on their own device.
        request_id: Makes the push safe to repeat. A push that has the same id as one of this
            worker's recent pushes publishes nothing.
        """
        swaps = (message := messages.version(expected)) is not None and message.number != 0
        if self._shards.several and (partial or swaps):
            raise messages.invalid(
                f"{'a partial push' if partial else 'compare-and-swap'} needs one order of pushes, "
                "and each shard has its own: push the whole model with no `expected`, or use one "
                "server"
            )
        encoding = messages.encoding(compression)
        if delta and encoding:
            raise messages.invalid(
                "a delta is exact, and compression is not: leave out `compression`, and use "
                "`dtype` to send a smaller type"
            )
        # The server first wants the workers' copy, and the script cannot step while it waits.
        for replica in self._stepping_replicas(model):
            replica.accept_weights()
        shards = self._shards_for(tensors)
        sources: Sequence[Divisible] = slots_of(tensors, dtensors=shards.is_team)
        if dtype is not None:
            from gradwire._tensors.cast import cast_all

            sources = cast_all(sources, dtype)
        return team_weights.push(
            shards,
            model,
            sources,
            expected=expected,
            encoding=encoding,
            copies=self._sent.for_push(shards, model, delta, partial),
            progress=progress,
            request_id=request_id,
            metadata=metadata,
            partial=partial,
            keep_versions=keep_versions,
        )

    def push_or_load(
        self, model: str, tensors: Tensors, *, expected: Version | int, **options: Any
    ) -> PushResult:
        """Like `push`, but loads the newest version into `tensors` if `expected` is not current."""
        shards = self._shards_for(tensors)
        weights = _into(tensors, fill_all=True, dtensors=shards.is_team)
        pushed = self.push(model, tensors, expected=expected, **options)
        if pushed.accepted:
            return pushed
        slots = slots_of(tensors, dtensors=shards.is_team) if options.get("partial") else []
        names = [slot.spec.name for slot in slots]
        order = Order(model, names=names, progress=options.get("progress", False))
        return PushResult(accepted=False, model=team_weights.pull(shards, order, weights))

    @overload
    def pull(
        self,
        model: str,
        into: Tensors | None = None,
        *,
        have: None = None,
        **options: Unpack[PullOptions],
    ) -> Snapshot: ...
    @overload
    def pull(
        self,
        model: str,
        into: Tensors | None = None,
        *,
        have: Version | int,
        **options: Unpack[PullOptions],
    ) -> Snapshot | None: ...
    def pull(
        self,
        model: str,
        into: Tensors | None = None,
        *,
        have: Version | int | None = None,
        wait: float = 0,
        version: Version | int | None = None,
        names: Iterable[str] = (),
        compression: Compression = None,
        encoding: Compression = None,
        framework: Framework | None = None,
        progress: Progress = False,
    ) -> Snapshot | None:
        """Fetches one version of a model: the newest, unless `version` is set.

        into: A module, which is loaded as its `load_state_dict` would load it, or a dict of tensors
            to fill. Names and shapes, and for a dict also types, are checked before any tensor is
            changed. By default the result is in new tensors.
        have: The version that the caller already holds. If it is still the newest, `pull` returns
            None. Otherwise, with `into` and no `compression`, only what differs from it is moved. A
            checksum finds any tensor that does not hold that version, which is then pulled whole.
        wait: Seconds to wait for the model to exist, or for a version other than `have`.
        names: Fetch only the tensors with these names.
        compression: How to compress the tensors on the wire. `encoding` is the protocol's name for
            the same setting; give only one of them.
        framework: The kind of new tensors to create: "torch" or "numpy". The default is "torch" if
            PyTorch is installed.
        """
        names = [names] if isinstance(names, str) else list(names)
        shards = self._shards_for(into)
        destination: Destination
        if into is None:
            chosen = choose_framework(framework)
            destination = NewTensors(lambda spec: new_slot(spec, chosen))
        elif framework is not None:
            raise messages.invalid("`framework` is for new tensors: leave it out with `into`")
        else:
            destination = _into(into, fill_all=not names, dtensors=shards.is_team)
        asked = messages.one_encoding(encoding, compression)
        base = None
        if shards.has_deltas and not asked:
            base = 0 if into is None or have is None else have
        order = Order(model, version, have, wait, names, asked, progress, base=base)
        info = team_weights.pull(shards, order, destination)
        if destination.tensors is None:
            return None
        return Snapshot(model=info, tensors=extra_state.decode_all(destination.tensors))

    def subscribe(
        self, model: str, into: Tensors, *, have: Version | int | None = None
    ) -> Subscription:
        """Loads a model if it exists, and starts to fetch its later versions in the background.

        Call the result's `update` between two batches, to write the newest version into `into`.

        into: A module or a dict of tensors, as for `pull`.
        have: A version that `into` may already hold, so that the first load can take deltas too.
        """
        return Subscription(self._shards, model, into, lambda: _into(into, fill_all=True), have)

    def iter_tensors(
        self,
        model: str,
        *,
        version: Version | int | None = None,
        wait: float = 0,
        names: Iterable[str] = (),
        framework: Framework | None = None,
    ) -> TensorStream:
        """Returns an iterator of (name, whole tensor) over one version, in bounded memory.

        An inference engine's `load_weights` takes such an iterator. The options are as in `pull`.
        """
        names = [names] if isinstance(names, str) else list(names)
        chosen = choose_framework(framework)
        order = Order(model, version, wait=messages.seconds("wait", wait), names=names)
        return TensorStream(self._shards, order, lambda spec: new_slot(spec, chosen))

    def watch(self, model: str) -> Iterator[ModelInfo]:
        """Yields the current version of a model, and then each newer one, without the tensors.

        A slow reader skips to the newest version. To move only what has changed, call `pull` with
        `into` and `have` for each one.
        """
        return weights_calls.watch(self._shards, model)

    def list_models(self) -> list[ModelInfo]:
        return weights_calls.list_models(self._shards)

    def delete_model(self, model: str) -> None:
        weights_calls.delete(self._shards, model)
        self._sent.drop(model)

    @overload
    def history(
        self, model: str, *, after_round: int = 0, follow: Literal[False] = False
    ) -> list[RoundRecord]: ...
    @overload
    def history(
        self, model: str, *, after_round: int = 0, follow: bool
    ) -> Iterable[RoundRecord]: ...
    def history(
        self, model: str, *, after_round: int = 0, follow: bool = False
    ) -> Iterable[RoundRecord]:
        """Returns a list of the records of a model's rounds, starting after round `after_round`.

        With `follow`, returns an iterator instead, which goes on to yield each round as it closes.
        """
        rounds = reports.history(self._shards, model, after_round, follow)
        return rounds if follow else list(rounds)

    def queue(
        self,
        name: str,
        capacity: int | None = None,
        *,
        max_bytes: int | None = None,
        drop_oldest: bool = False,
        durable: bool = False,
        group_timeout: float | None = None,
    ) -> Queue:
        """Returns the queue called `name`, and creates it if it does not exist.

        An existing queue must have the same settings. If no settings are given, the queue must
        already exist.

        drop_oldest: When the queue is full, drop the oldest items instead of making producers wait.
        durable: Changes that the server has acknowledged survive a crash of the server.
        group_timeout: Seconds without a new item, after which an incomplete group is dropped. The
            default is 600.
        """
        queue = Queue(self._connection, name)
        timeout = messages.duration("group_timeout", group_timeout)
        queue._open(
            "queue", capacity, max_bytes, durable, drop_oldest=drop_oldest, group_timeout=timeout
        )
        return queue

    def replay(
        self,
        name: str,
        capacity: int | None = None,
        *,
        max_bytes: int | None = None,
        alpha: float | None = None,
        durable: bool = False,
    ) -> Replay:
        """Returns the replay buffer called `name`, and creates it if it does not exist.

        An existing replay must have the same settings. If no settings are given, the replay must
        already exist.

        alpha: Rows are sampled in proportion to priority ** alpha. The default is 1, and 0 samples
            uniformly.
        durable: Changes that the server has acknowledged survive a crash of the server.
        """
        replay = Replay(self._connection, name)
        replay._open("replay", capacity, max_bytes, durable, alpha=alpha, uniform=alpha == 0)
        return replay

    def list_tables(self) -> list[TableInfo]:
        """Lists the server's queues and replays."""
        request, kind = data_pb2.ListTablesRequest(), data_pb2.ListTablesResponse
        return self._connection.list_all("Data/ListTables", request, kind, "tables")

    def delete_table(self, name: str) -> None:
        """Deletes a queue or a replay."""
        request = build(data_pb2.DeleteTableRequest, table=name)
        self._connection.delete("Data/DeleteTable", request, data_pb2.DeleteTableResponse)

    def status(self) -> ServerStatus:
        """Returns the server's memory use, models, groups and tables, as in `gradwire status`."""
        shards = self._shards
        return merge_shards.status(shards.each(lambda shard: reports.status(shards[shard])))

    def model_activity(self, model: str, *, after_event: int = 0) -> Activity:
        """Returns what a model's workers have done lately, and the versions that its readers hold.

        after_event: Only events with a higher `sequence` are returned.
        """
        return reports.activity(self._shards, "model", model, after_event=after_event)

    def group_activity(self, group: str, *, after_event: int = 0, after_round: int = 0) -> Activity:
        """Returns what an all-reduce group's workers have done lately, and its latest rounds."""
        return reports.activity(
            self._shards, "group", group, after_event=after_event, after_round=after_round
        )

    def checkpoint(self, model: str) -> SavedModel:
        """Makes the server save a model and its optimizer's state now."""
        for replica in self._stepping_replicas(model):
            replica.check_can_refresh()
        return reports.checkpoint(self._shards, model)

    def list_checkpoints(self, model: str) -> list[KeptCheckpoint]:
        """Lists the checkpoints that `rollback` can take a model to, oldest first."""
        return recovery.list_checkpoints(self._shards, model)

    def rollback(
        self, model: str, *, steps: int | None = None, version: Version | int | None = None
    ) -> RolledBack:
        """Takes a model back to a checkpoint, with its optimizer state, step count and schedule.

        Running workers go on from there. By default, the target is the newest checkpoint from
        before the current state, and before any round that had an outlier.

        steps: Go to the newest checkpoint that has at most this many steps, and is not undone.
        version: Go to the checkpoint of this version. That can undo an earlier rollback.
        """
        return recovery.rollback(self._shards, model, steps, version)

    def evict(self, model: str, worker: str, *, undo: bool = False) -> bool:
        """Removes a worker from a model, and refuses its name from then on.

        Rounds go on without it. Returns whether it was a member. `undo` lets it in again.
        """
        return recovery.evict(self._shards, model, worker, undo)

    def close(self) -> None:
        """Leaves every model and group, and ends every call in progress with ClosedError."""
        try:
            # The ranks of a team must close theirs in the same order.
            for trainee in sorted(self._trainees, key=lambda each: each._trainee.replica.name):
                trainee.close()
        finally:
            self._shards.close()
            self._sent.clear()

    def _stepping_replicas(self, model: str) -> list[WorkerReplica]:
        """Returns the replicas with which this client steps `model` for itself."""
        own: list[Any] = [e._trainee.replica for e in self._trainees if e.step_on == "workers"]
        return [replica for replica in own if replica.name == model]

    def _shards_for(self, tensors: Tensors | None) -> Shards:
        """Returns the connections of the team that holds `tensors`, if they are DTensors."""
        if "torch.distributed.tensor" not in sys.modules:
            return self._shards
        from gradwire._torch.team.find import team_for

        return team_for(self._shards, tensors, known=self._teams)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise messages.invalid(
            "a client cannot be copied or pickled: call gradwire.connect in each process"
        )


def _into(tensors: Tensors, *, fill_all: bool, dtensors: bool = False) -> Destination:
    """Returns a destination that writes a pulled model into the caller's module or dict."""
    if is_module(tensors):
        from gradwire._torch.into_module import IntoModule

        return IntoModule(tensors, fill_all=fill_all, dtensors=dtensors)
    return Into(slots_of(tensors, writable=True, dtensors=dtensors), fill_all)
