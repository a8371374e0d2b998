"""One worker's part in training one model, which the optimizer and local steps share."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from gradwire import _dtypes, _messages, _server_state, _settings, _weights
from gradwire._connection import Connection, expect
from gradwire._options import TrainingOptions
from gradwire._placement import Into
from gradwire._progress import Progress, meters_for
from gradwire._tensors import Slot, slots_of
from gradwire._torch_tensors import fingerprint
from gradwire._transport import Meter, Source, Stream, Upload
from gradwire.errors import ConflictError, NotFoundError
from gradwire.membership import Membership
from gradwire.results import ModelInfo, StepResult, Version
from gradwire.v1 import reduce_pb2

Self = TypeVar("Self", bound="Trainee")


class Trainee:
    """Joins the model, creates it or loads it, and configures it. One thread at a time."""

    def __init__(
        self,
        connection: Connection,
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
        self._connection = connection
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
        self._membership = Membership(connection, model=name, group=None)
        self._call = _StepCall(connection)
        self._leave = weakref.finalize(self, _leave, self._membership, self._call)
        try:
            self._held = self._push_or_load(name, slots)
            self._configure(training, options.get("replace", False))
            # A model that has taken steps has the state to go with its weights.
            if self.steps == 0 and _settings.has_stepped(optimizer):
                _server_state.send(
                    connection, self._held, module, optimizer, optimizer.state_dict()
                )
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
        """Loads the newest version. False if the model still holds that after `wait` seconds."""
        weights = Into(slots_of(self._module), fill_all=True)
        held = self._held
        fields: dict[str, Any] = {"model": held.name, "have": _messages.version(held.version)}
        self._held = _weights.pull(self._connection, weights, wait, progress, held.id, **fields)
        return weights.specs is not None

    def state_dict(self) -> dict[str, Any]:
        """The server's state, as the local optimizer would give it. Its tensors are on the CPU."""
        return _server_state.fetch(self._connection, self._held, self._module, self._optimizer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the server's state, for every worker, and this worker's settings."""
        local = self._optimizer
        if not _server_state.send(self._connection, self._held, self._module, local, state_dict):
            raise ConflictError(
                f"model {self._held.name!r} has moved on from version {self.version.number}, and "
                "keeps its state: load it before any worker steps, or call pull first"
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

    def _exchange(
        self,
        gradient_of: Callable[[Slot], Source | None],
        weight: float,
        metrics: Mapping[str, Any] | None,
        reply: _messages.Reply | None,
        request_id: str | None,
        progress: Progress,
    ) -> StepResult:
        connection = self._connection
        connection.check_open()
        self._membership.check()
        if (marks := fingerprint(self._module)) != self._fingerprint:
            self._slots = slots_of(self._module)
            self._weights, self._fingerprint = Into(self._slots, fill_all=False), marks
        slots = self._slots
        if _settings.count_parameters(self._optimizer) != self._configured_parameters:
            self._configure(self._training(slots), replace=True)
        who = _messages.contributor(
            connection.worker, connection.request_id(request_id), weight, metrics
        )
        header = _messages.build(
            reduce_pb2.StepHeader,
            model=self._held.name,
            model_id=self._held.id,
            contributor=who,
            base=_messages.version(self._held.version),
            reply=self._reply if reply is None else _messages.reply(reply),
            reply_encoding=self._reply_encoding,
            groups=_settings.current_settings(self._optimizer),
        )
        sent = self._contribution(slots, gradient_of) if who.weight else []
        try:
            with meters_for(progress, "gradients", "weights") as (up, down):
                upload = Upload(reduce_pb2.StepRequest(header=header), sent, self._encoding, up)
                response = connection.retry(lambda: self._call.attempt(upload, self._weights, down))
        except NotFoundError as error:
            raise NotFoundError(
                f"the server no longer has model {self._held.name!r}: it restarted, or the model "
                "was deleted. This worker keeps its weights: wrap the optimizer again to go on",
                error.reason,
            ) from None
        result = StepResult(**_messages.fields_of(response.result))
        if response.HasField("chunk"):
            self._held = result.model
        return result

    def _contribution(
        self, slots: list[Slot], gradient_of: Callable[[Slot], Source | None]
    ) -> Sequence[Source]:
        sent: list[Source] = []
        for slot in slots:
            if slot.spec.alias_of:
                continue
            if slot.spec.is_buffer and _dtypes.is_reducible(slot.spec):
                sent.append(slot)
            elif slot.spec.name in self._stepped and (gradient := gradient_of(slot)):
                sent.append(gradient)
        return sent

    def _push_or_load(self, name: str, slots: list[Slot]) -> ModelInfo:
        options = self._options
        expected, metadata = Version(0), options.get("metadata")
        buffers = {slot.spec.name for slot in slots if slot.spec.is_buffer}
        while True:
            pushed = _weights.push(
                self._connection,
                slots,
                progress=options.get("progress", False),
                model=name,
                expected=_messages.version(expected),
                metadata=metadata,
                keep_versions=options.get("keep_versions"),
            )
            if pushed.accepted:
                return pushed.model
            weights = Into(slots, fill_all=True)
            loaded = _weights.pull(
                self._connection, weights, progress=options.get("progress", False), model=name
            )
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
            ),
            max_staleness=options.get("max_staleness"),
            clip_norm=options.get("clip_norm"),
            max_steps=_messages.count("max_steps", options.get("max_steps")),
        )

    def _configure(self, training: reduce_pb2.Training, replace: bool) -> None:
        request = _messages.build(
            reduce_pb2.ConfigureRequest, model=self._held.name, training=training, replace=replace
        )
        found = self._connection.ask("Reduce/Configure", request, reduce_pb2.ConfigureResponse)
        # The server itself compares the algorithms, the groups and the round policy.
        theirs, ours = _limits(found.training), _limits(training)
        if differences := [f"{k}={v}, not {ours[k]}" for k, v in theirs.items() if v != ours[k]]:
            raise ConflictError(
                f"model {request.model!r} is configured already, with {differences[0]}: use the "
                "same settings, or set replace to change them",
                "SETTINGS_CONFLICT",
            )
        self._configured_parameters = _settings.count_parameters(self._optimizer)


class _StepCall:
    """One call carries step after step, and is opened anew after one fails."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stream: Stream | None = None

    def attempt(self, upload: Upload, into: Into, meter: Meter | None) -> reduce_pb2.StepResponse:
        try:
            stream = self._stream = self._stream or self._connection.open("Reduce/Step")
            stream.send(upload)
            return expect(stream.receive(reduce_pb2.StepResponse, into.place, meter))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


def _leave(membership: Membership, call: _StepCall) -> None:
    membership.close()
    call.close()


def _limits(training: reduce_pb2.Training) -> dict[str, float | None]:
    return {
        "clip_norm": training.clip_norm or None,
        "max_steps": training.max_steps or None,
        "max_staleness": training.max_staleness if training.HasField("max_staleness") else None,
    }
