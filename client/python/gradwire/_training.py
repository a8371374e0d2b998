"""One worker's part in training one model, which the optimizer and local steps share."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from gradwire import (
    _dtypes,
    _joined,
    _messages,
    _notices,
    _pull,
    _server_state,
    _settings,
    _weights,
)
from gradwire._connection import Connection, Scope, expect
from gradwire._feedback import Residuals
from gradwire._finalizer import finalizer
from gradwire._options import TrainingOptions
from gradwire._parts import Assembly, cut
from gradwire._placement import Into
from gradwire._progress import Progress, meters_for
from gradwire._shards import Shards
from gradwire._tensors import Slot, slots_of
from gradwire._torch_tensors import fingerprint
from gradwire._transport import Divisible, Meter, Placement, Stream, Upload
from gradwire.errors import ConflictError, NotFoundError
from gradwire.membership import Membership
from gradwire.results import ModelInfo, Outcome, StepResult, Version
from gradwire.v1 import reduce_pb2

Self = TypeVar("Self", bound="Trainee")


class Trainee:
    """Joins the model, creates it or loads it, and configures it. One thread at a time."""

    def __init__(
        self,
        shards: Shards,
        name: str,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        options: TrainingOptions,
    ) -> None:
        if unknown := options.keys() - TrainingOptions.__annotations__:
            known = ", ".join(TrainingOptions.__annotations__)
            raise TypeError(f"there is no keyword {min(unknown)!r}: the options are {known}")
        optimizer = optimizer._optimizer if isinstance(optimizer, Trainee) else optimizer
        _settings.check_supported(module, optimizer)
        self._shards = shards
        self._residuals = Residuals()
        self._rounds = 0
        # The weights came compressed, and so are not quite those of their version.
        self._rounded = False
        self._module = module
        self._optimizer: torch.optim.Optimizer = optimizer
        self._stepped: set[str] = set()
        self._configured_parameters: list[int] = []
        self._options = options
        self._encoding = _messages.encoding(options.get("compression"))
        self._reply_encoding = _messages.encoding(
            options.get("reply_encoding"), options.get("compression")
        )
        self._reply = _messages.reply(options.get("reply", "wait"))
        slots = slots_of(module)
        self._fingerprint: list[object] | None = None
        training = self._training(slots)
        # Before the pull, so that an elastic round cannot leave this worker behind from the start.
        self._membership = Membership(shards, name, "model")
        is_first = len(self.members) == 1
        self._calls = [_StepCall(connection) for connection in shards]
        self._leave = finalizer(self, _leave, self._membership, self._calls)
        try:
            self._held = self._push_or_load(name, slots)
            self._configure(training, options.get("replace", False))
            if is_first:
                _notices.note_resumed(self._held)
            # A model that has taken steps has the state to go with its weights.
            if self.steps == 0 and _settings.has_stepped(optimizer):
                _server_state.send(shards, self._held, module, optimizer, optimizer.state_dict())
        except BaseException:
            self.close()
            raise

    @property
    def version(self) -> Version:
        """Of the weights that this worker holds."""
        return self._held.version

    @property
    def steps(self) -> int:
        """How many steps the model had taken at that version."""
        return self._held.steps

    @property
    def members(self) -> list[str]:
        return self._membership.members

    def pull(self, *, wait: float = 0, progress: Progress = False) -> bool:
        """Loads the newest version, uncompressed. False if it still holds that after `wait`."""
        before = self._held
        loaded = self._load(have=self.version, wait=wait, progress=progress)
        if self._rounded and not self._has_local_steps():
            loaded = self._load(progress=progress)
        _notices.note_rollback(before, self._held)
        return loaded

    def state_dict(self) -> dict[str, Any]:
        """The server's state, as the local optimizer would give it. Its tensors are on the CPU."""
        return _server_state.fetch(self._shards, self._held, self._module, self._optimizer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the server's state, for every worker, and this worker's settings."""
        local = self._optimizer
        if not _server_state.send(self._shards, self._held, self._module, local, state_dict):
            raise ConflictError(
                f"model {self._held.name!r} has moved on from version {self.version.number}, and "
                "keeps its state: load it before any worker steps, or call pull first",
                "SETTINGS_CONFLICT",
            )
        for group, saved in zip(local.param_groups, state_dict["param_groups"], strict=True):
            group.update(copy.deepcopy({k: v for k, v in saved.items() if k != "params"}))

    def close(self) -> None:
        """Leaves the model, so that no round waits for this worker."""
        self._leave()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, **fields: Any) -> bool:
        weights, held = Into(slots_of(self._module), fill_all=True), self._held
        order = _pull.Order(held.name, model_id=held.id, trains=True, **fields)
        try:
            self._held = _pull.pull(self._shards, order, weights)
        finally:
            if loaded := weights.specs is not None:
                self._note_load()
        self._rounded = bool(order.encoding) if loaded else self._rounded
        return loaded

    def _has_local_steps(self) -> bool:
        return False

    def _note_load(self) -> None:
        """A pull has written to the module, even if it then failed."""

    def _exchange(
        self,
        gradient_of: Callable[[Slot], Divisible | None],
        weight: float,
        metrics: Mapping[str, Any] | None,
        reply: _messages.Reply | None,
        request_id: str | None,
        progress: Progress,
    ) -> StepResult:
        shards, held, connection = self._shards, self._held, self._shards[0]
        connection.check_open()
        self._membership.check()
        if (marks := fingerprint(self._module)) != self._fingerprint:
            self._slots = slots_of(self._module)
            self._weights = Assembly(Into(self._slots, fill_all=False), len(shards))
            self._fingerprint = marks
        slots = self._slots
        if _settings.count_parameters(self._optimizer) != self._configured_parameters:
            self._configure(self._training(slots), replace=True)
        who = _messages.contributor(
            connection.worker, connection.request_id(request_id), weight, metrics
        )
        header = _messages.build(
            reduce_pb2.StepHeader,
            contributor=who,
            reply=self._reply if reply is None else _messages.reply(reply),
            reply_encoding=self._reply_encoding,
            groups=_settings.current_settings(self._optimizer),
            seniority=self._rounds + 1,
        )
        sent = self._contribution(slots, gradient_of) if who.weight else []
        overlap = self._options.get("overlap", False)

        def step_on(shard: int) -> reduce_pb2.StepResponse:
            request = reduce_pb2.StepRequest(header=header)
            request.header.model = shards.name_on(shard, held.name)
            request.header.model_id = shards.id_on(shard, held.id)
            request.header.base.number = held.version.number
            request.header.base.epoch = shards.id_on(shard, held.version.epoch)
            call, place = self._calls[shard], self._weights.placement(shard)
            with self._residuals.fed_into(cut(sent, shard, len(shards)), self._encoding) as parts:
                upload = Upload(request, parts, self._encoding, ups[shard], overlap=overlap)
                return shards[shard].retry(lambda: call.attempt(upload, place, downs[shard]))

        try:
            with (
                meters_for(progress, "gradients", "weights") as (up, down),
                _notices.in_round(shards, "model", held.name),
            ):
                ups, downs = _joined.meters(up, len(shards)), _joined.meters(down, len(shards))
                responses = shards.each(step_on)
        except NotFoundError as error:
            server = "a shard" if shards.several else "the server"
            mend = (
                ", in which other shards may have stepped their parts: push them, and"
                if shards.several
                else ":"
            )
            raise NotFoundError(
                f"{server} no longer has model {held.name!r}: it restarted, or the model was "
                f"deleted. This worker keeps its weights{mend} wrap the optimizer again to go on",
                error.reason,
            ) from None
        result = self._result_of(responses)
        self._residuals.note(result.outcome)
        self._rounds += result.outcome not in (Outcome.STALE, Outcome.FINISHED)
        _notices.note_rollback(held, self._held)
        return result

    def _result_of(self, responses: list[reduce_pb2.StepResponse]) -> StepResult:
        results = [_messages.fields_of(response.result) for response in responses]
        parts = [result.pop("model") for result in results]
        if not _joined.match(parts):
            self._load(encoding=self._reply_encoding)
            model = self._held
        else:
            model = _joined.model(parts)
            if responses[0].HasField("chunk"):
                self._held, self._rounded = model, bool(self._reply_encoding)
        return StepResult(model=model, **_joined.result(results))

    def _contribution(
        self, slots: list[Slot], gradient_of: Callable[[Slot], Divisible | None]
    ) -> Sequence[Divisible]:
        sent: list[Divisible] = []
        for slot in slots:
            if slot.spec.alias_of:
                continue
            if slot.spec.is_buffer and _dtypes.is_reducible(slot.spec):
                sent.append(slot)
            elif slot.spec.name in self._stepped and (gradient := gradient_of(slot)):
                sent.append(gradient)
        if self._options.get("overlap"):
            # A slice waits for all that is sent before it, so they go in the server's order.
            ranks = {spec.name: i for i, spec in enumerate(self._weights.destination.specs or ())}
            sent.sort(key=lambda source: ranks.get(source.spec.name, 0))
        return sent

    def _push_or_load(self, name: str, slots: list[Slot]) -> ModelInfo:
        options = self._options
        expected, metadata = Version(0), options.get("metadata")
        buffers = {slot.spec.name for slot in slots if slot.spec.is_buffer}
        while True:
            pushed = _weights.push(
                self._shards,
                name,
                slots,
                progress=options.get("progress", False),
                expected=expected,
                metadata=metadata,
                keep_versions=options.get("keep_versions"),
            )
            if pushed.accepted:
                return pushed.model
            weights = Into(slots, fill_all=True)
            order = _pull.Order(name, progress=options.get("progress", False), trains=True)
            loaded = _pull.pull(self._shards, order, weights)
            if buffers <= {spec.name for spec in weights.specs or () if spec.is_buffer}:
                return loaded
            # It came from a dict or a file, which cannot tell buffers from parameters.
            expected, metadata = loaded.version, loaded.metadata

    def _training(self, slots: list[Slot]) -> reduce_pb2.Training:
        options = self._options
        groups, self._stepped = _settings.parameter_groups(self._optimizer, slots)
        return _messages.build(
            reduce_pb2.Training,
            groups=groups,
            round=_messages.round_policy(
                options.get("workers"),
                options.get("min_workers"),
                options.get("timeout"),
                options.get("sum", False),
                options.get("overlap", False),
            ),
            max_staleness=options.get("max_staleness"),
            clip_norm=options.get("clip_norm"),
            max_steps=_messages.count("max_steps", options.get("max_steps")),
        )

    def _configure(self, training: reduce_pb2.Training, replace: bool) -> None:
        shards, name = self._shards, self._held.name

        def configure(shard: int) -> reduce_pb2.ConfigureResponse:
            model, kind = shards.name_on(shard, name), reduce_pb2.ConfigureRequest
            request = _messages.build(kind, model=model, training=training, replace=replace)
            return shards[shard].ask("Reduce/Configure", request, reduce_pb2.ConfigureResponse)

        found = shards.each(configure)[0]
        # The server itself compares the algorithms, the groups and the round policy.
        theirs, ours = _limits(found.training), _limits(training)
        if differences := [f"{k}={v}, not {ours[k]}" for k, v in theirs.items() if v != ours[k]]:
            raise ConflictError(
                f"model {name!r} is configured already, with {differences[0]}: use the "
                "same settings, or pass replace=True to change them",
                "SETTINGS_CONFLICT",
            )
        self._configured_parameters = _settings.count_parameters(self._optimizer)


class _StepCall:
    """One call carries step after step, and is opened anew after one fails."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stream: Stream | None = None

    def attempt(
        self, upload: Upload, place: Placement[Any], meter: Meter | None
    ) -> reduce_pb2.StepResponse:
        try:
            stream = self._stream = self._stream or self._connection.open("Reduce/Step")
            Scope.track(stream).send(upload)
            return expect(stream.receive(reduce_pb2.StepResponse, place, meter))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


def _leave(membership: Membership, calls: list[_StepCall]) -> None:
    membership.close()
    for call in calls:
        call.close()


def _limits(training: reduce_pb2.Training) -> dict[str, float | None]:
    return {
        "clip_norm": training.clip_norm or None,
        "max_steps": training.max_steps or None,
        "max_staleness": training.max_staleness if training.HasField("max_staleness") else None,
    }
