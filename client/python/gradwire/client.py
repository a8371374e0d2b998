"""The calls. docs/python.md is their guide."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from gradwire import _all_reduce, _messages, _weights
from gradwire._connection import Connection
from gradwire._messages import Compression, build
from gradwire._options import PullOptions, TrainingOptions
from gradwire._placement import Destination, Into, NewTensors
from gradwire._progress import Progress
from gradwire._tensors import Framework, Tensors, choose_framework, new_slot, slots_of
from gradwire.membership import Membership
from gradwire.queue import Queue
from gradwire.replay import Replay
from gradwire.results import (
    ModelInfo,
    PushResult,
    Reduced,
    RoundRecord,
    SavedModel,
    ServerStatus,
    Snapshot,
    TableInfo,
    Version,
)
from gradwire.v1 import admin_pb2, data_pb2, reduce_pb2, weights_pb2

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

    from gradwire.local_steps import LocalSteps
    from gradwire.optimizer import Optimizer


class Client:
    """One worker's connection to a server. Any thread may call it.

    Calls block, and Ctrl-C ends them. When the connection is lost they reconnect and send again,
    which never counts anything twice. Tensors are a module, or a dict of tensors, arrays or bytes.
    `progress` is True for a bar, or a function of the bytes moved so far and in all.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._groups: dict[str, Membership] = {}

    @property
    def worker(self) -> str:
        return self._connection.worker

    def optimizer(
        self,
        name: str,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        **options: Unpack[TrainingOptions],
    ) -> Optimizer:
        """Wraps an optimizer, so that its steps are taken on the server, on the mean gradient.

        The first worker creates the model. The others, and any that start later, load its weights.

        workers: How many contributions close a round. None: elastic, one from each that is there.
        min_workers: The fewest that may close it, when all that are there are in, or at `timeout`.
        timeout: Seconds from a round's first contribution; by default 10 minutes.
        sum: Sum the weighted gradients instead of averaging them.
        max_staleness: How many versions old a gradient may be.
        clip_norm: As `clip_grad_norm_`, on the combined gradient.
        max_steps: After this many, every step's outcome is "finished".
        compression: "fp16" or "bf16" on the wire: both ways, unless `reply_encoding` is set.
        reply: "wait" for the round, or go on at once with the "latest" weights or "none".
        replace: Put these settings in place of the server's, instead of checking that they agree.
        metadata, keep_versions: As in `push`, if this worker creates the model.
        progress: For the first transfer.
        """
        from gradwire.optimizer import Optimizer

        return Optimizer(self._connection, name, model, optimizer, options)

    def local_steps(
        self,
        name: str,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        **options: Unpack[TrainingOptions],
    ) -> LocalSteps:
        """As `optimizer`, for workers that train alone between calls of `sync`.

        `optimizer` is the outer one: SGD with lr=1 is federated averaging.
        """
        from gradwire.local_steps import LocalSteps

        return LocalSteps(self._connection, name, model, optimizer, options)

    def all_reduce(
        self,
        group: str,
        tensors: Tensors,
        *,
        workers: int | None = None,
        weight: float = 1.0,
        into: Tensors | None = None,
        sum: bool = False,
        min_workers: int | None = None,
        timeout: float | None = None,
        tag: str = "",
        metrics: Mapping[str, Any] | None = None,
        compression: Compression = None,
        reply_encoding: Compression = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> Reduced:
        """The weighted mean or sum of each tensor over those who sent it.

        Unless `sum` is set, integers get the maximum.

        workers: None is elastic: this worker joins the group, and stays as if by `join`.
        into: Where to put the result, such as `tensors` itself. By default, in new tensors.
        tag: Callers meet only those with the same tag, which is used once.
        """
        connection = self._connection
        header = build(
            reduce_pb2.AllReduceHeader,
            group=group,
            contributor=_messages.contributor(
                connection.worker, connection.request_id(request_id), weight, metrics
            ),
            round=_messages.round_policy(workers, min_workers, timeout, sum),
            reply_encoding=_messages.encoding(reply_encoding, compression),
            tag=tag,
        )
        encoding = _messages.encoding(compression)
        if workers is None:
            self.join(group)
        return _all_reduce.all_reduce(connection, header, tensors, into, encoding, progress)

    def join(self, group: str) -> Membership:
        """Makes this worker a member of an all-reduce group, until it or the client is closed."""
        self._connection.check_open()
        with self._lock:
            if not (group in self._groups and self._groups[group].active):
                if ended := self._groups.pop(group, None):
                    ended.check_not_ousted()
                self._groups[group] = Membership(self._connection, model=None, group=group)
            return self._groups[group]

    def register_ddp_hook(
        self,
        group: str,
        model: torch.nn.parallel.DistributedDataParallel,
        *,
        timeout: float | None = None,
        compression: Compression = None,
    ) -> None:
        """Has DistributedDataParallel average its gradients here. Call it on every rank."""
        from gradwire import _ddp

        _messages.encoding(compression)
        workers = _ddp.count_ranks(model)
        _ddp.register(
            model,
            lambda bucket: self.all_reduce(
                group,
                bucket,
                into=bucket,
                workers=workers,
                timeout=timeout,
                compression=compression,
            ),
        )

    def average_optimizer_state(
        self, group: str, optimizer: torch.optim.Optimizer, **options: Any
    ) -> Reduced:
        """Averages the state of local optimizers, in place. `options` are those of `all_reduce`.

        Step counts become the highest, and an optimizer with no state yet gets the others'.
        """
        from gradwire import _optimizer_state

        reduced = self.all_reduce(group, _optimizer_state.flatten(optimizer), **options)
        _optimizer_state.load(optimizer, reduced)
        return reduced

    def push(
        self,
        name: str,
        tensors: Tensors,
        *,
        expected: Version | int | None = None,
        metadata: Mapping[str, str] | None = None,
        partial: bool = False,
        keep_versions: int | None = None,
        compression: Compression = None,
        request_id: str | None = None,
        progress: Progress = False,
    ) -> PushResult:
        """Publishes a new version of a model, whole or not at all.

        expected: Publish only if this is the current version. 0: only if there is no such model.
        partial: Add or replace what is sent, and keep the rest.
        keep_versions: How many versions stay pullable. A new model keeps 1.
        """
        return _weights.push(
            self._connection,
            slots_of(tensors),
            _messages.encoding(compression),
            progress,
            request_id,
            model=name,
            expected=_messages.version(expected),
            metadata=metadata,
            partial=partial,
            keep_versions=keep_versions,
        )

    def push_or_load(
        self, name: str, tensors: Tensors, *, expected: Version | int, **options: Any
    ) -> PushResult:
        """As `push`, but if `expected` does not hold, `tensors` get the newest version."""
        slots = slots_of(tensors, writable=True)
        pushed = self.push(name, tensors, expected=expected, **options)
        if pushed.accepted:
            return pushed
        names = [slot.spec.name for slot in slots] if options.get("partial") else []
        weights = Into(slots, fill_all=True)
        return PushResult(False, _weights.pull(self._connection, weights, model=name, names=names))

    @overload
    def pull(
        self,
        name: str,
        into: Tensors | None = None,
        *,
        have: None = None,
        **options: Unpack[PullOptions],
    ) -> Snapshot: ...
    @overload
    def pull(
        self,
        name: str,
        into: Tensors | None = None,
        *,
        have: Version | int,
        **options: Unpack[PullOptions],
    ) -> Snapshot | None: ...
    def pull(
        self,
        name: str,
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

        into: Tensors to fill. Names, types and shapes are checked before any is changed.
        have: The version that the caller holds. The result is None while that is the newest.
        wait: Seconds to wait for the model to exist, or to differ from `have`.
        names: Only these tensors.
        compression: On the wire. `encoding` is the protocol's name for it.
        framework: Of new tensors: "torch" or "numpy". By default torch, if it is installed.
        """
        names = [names] if isinstance(names, str) else list(names)
        destination: Destination
        if into is None:
            chosen = choose_framework(framework)
            destination = NewTensors(lambda spec: new_slot(spec, chosen))
        else:
            destination = Into(slots_of(into, writable=True), fill_all=not names)
        model = _weights.pull(
            self._connection,
            destination,
            wait,
            progress,
            model=name,
            version=_messages.version(version),
            have=_messages.version(have),
            names=names,
            encoding=_messages.encoding(encoding, compression),
        )
        return None if destination.tensors is None else Snapshot(model, destination.tensors)

    def watch(self, name: str) -> Iterator[ModelInfo]:
        """The current version, then newer ones. A slow reader skips to the newest."""
        request = build(weights_pb2.WatchRequest, model=name)
        announced = None
        for news in self._connection.follow("Weights/Watch", request, weights_pb2.WatchResponse):
            if news.model.version != announced:
                announced = news.model.version
                yield _messages.result_of(news.model)

    def list_models(self) -> list[ModelInfo]:
        request, kind = weights_pb2.ListModelsRequest(), weights_pb2.ListModelsResponse
        return self._connection.list_all("Weights/ListModels", request, kind, "models")

    def delete_model(self, name: str) -> None:
        request = build(weights_pb2.DeleteModelRequest, model=name)
        self._connection.delete("Weights/DeleteModel", request, weights_pb2.DeleteModelResponse)

    @overload
    def history(
        self, name: str, *, after_round: int = 0, follow: Literal[False] = False
    ) -> list[RoundRecord]: ...
    @overload
    def history(
        self, name: str, *, after_round: int = 0, follow: bool
    ) -> Iterable[RoundRecord]: ...
    def history(
        self, name: str, *, after_round: int = 0, follow: bool = False
    ) -> Iterable[RoundRecord]:
        """A list of a model's rounds. With `follow`, an iterator that goes on as they close."""
        request = build(
            reduce_pb2.HistoryRequest, model=name, after_round=after_round, follow=follow
        )

        def rounds() -> Iterator[RoundRecord]:
            pages = self._connection.follow("Reduce/History", request, reduce_pb2.HistoryResponse)
            for record in (record for page in pages for record in page.rounds):
                request.after_round = record.number
                yield _messages.result_of(record)

        return rounds() if follow else list(rounds())

    def queue(
        self,
        name: str,
        capacity: int | None = None,
        *,
        max_bytes: int | None = None,
        drop_oldest: bool = False,
        durable: bool = False,
    ) -> Queue:
        """Creates a queue, unless it exists with these settings. With none, it must exist.

        drop_oldest: When it is full, drop items instead of making producers wait.
        durable: What was acknowledged survives a crash of the server.
        """
        queue = Queue(self._connection, name)
        queue._open("queue", capacity, max_bytes, durable, drop_oldest=drop_oldest)
        return queue

    def replay(
        self,
        name: str,
        capacity: int | None = None,
        *,
        max_bytes: int | None = None,
        alpha: float = 0,
        durable: bool = False,
    ) -> Replay:
        """Creates a replay, unless it exists with these settings. With none, it must exist.

        alpha: A row is drawn in proportion to priority ** alpha. 0: uniformly.
        """
        replay = Replay(self._connection, name)
        replay._open("replay", capacity, max_bytes, durable, alpha=alpha)
        return replay

    def list_tables(self) -> list[TableInfo]:
        request, kind = data_pb2.ListTablesRequest(), data_pb2.ListTablesResponse
        return self._connection.list_all("Data/ListTables", request, kind, "tables")

    def delete_table(self, name: str) -> None:
        request = build(data_pb2.DeleteTableRequest, table=name)
        self._connection.delete("Data/DeleteTable", request, data_pb2.DeleteTableResponse)

    def status(self) -> ServerStatus:
        """What `gradwire status` shows."""
        request = admin_pb2.GetStatusRequest()
        fields: dict[str, Any] = {}
        for part in self._connection.follow(
            "Admin/GetStatus", request, admin_pb2.GetStatusResponse
        ):
            if (kind := part.WhichOneof("part")) == "server":
                fields = {
                    **_messages.fields_of(part.server),
                    "models": [],
                    "groups": [],
                    "tables": [],
                }
            elif kind:
                fields[f"{kind}s"].append(_messages.result_of(getattr(part, kind)))
        return ServerStatus(**fields)

    def checkpoint(self, name: str) -> SavedModel:
        """Has the server save a model now, with its optimizer's state."""
        request = build(admin_pb2.CheckpointRequest, model=name)
        saved = self._connection.ask("Admin/Checkpoint", request, admin_pb2.CheckpointResponse)
        return SavedModel(**_messages.fields_of(saved))

    def close(self) -> None:
        """Leaves every model and group, and ends every call with ClosedError."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise _messages.invalid(
            "a client cannot be copied or pickled: call gradwire.connect in each process"
        )
