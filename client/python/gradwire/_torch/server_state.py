"""The calls that fetch and replace the server's optimizer state, and the weights that go with it.

Each function covers all the shards of a model. `Replica`, `Resume` and `RemoteState` call them.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from gradwire._services import merge_shards, weights_calls
from gradwire._services.puller import model_replaced
from gradwire._services.shards import Shards
from gradwire._services.together import Transfer
from gradwire._tensors.convert import new_slot, slots_of
from gradwire._tensors.device import packed
from gradwire._tensors.parts import Assembly, cut
from gradwire._tensors.placement import NewTensors, owner_of
from gradwire._tensors.slots import Slot
from gradwire._tensors.torch_slots import TorchSlot, local_of
from gradwire._torch.writes import VALUE
from gradwire._transport import messages
from gradwire._transport.interface import Spec, Upload
from gradwire.errors import ConflictError, TimedOutError
from gradwire.results import ModelInfo, Version
from gradwire.v1 import reduce_pb2

# Optimizer state, keyed by the protocol's names, such as "exp_avg/fc.weight".
State = dict[str, torch.Tensor]


class Fetched(NamedTuple):
    """The server's optimizer state, and the model version that it belongs to."""

    model: ModelInfo
    state: State
    # The model's tensors, if they were asked for and the caller holds another version.
    values: dict[str, torch.Tensor]
    # For a model whose workers step: whether weights were pushed after the state was sent.
    pushed_since: bool = False


def fetch(shards: Shards, held: ModelInfo, with_weights: bool) -> Fetched:
    """Fetches the optimizer state. `with_weights` adds the weights if `held` is out of date."""
    found = NewTensors(lambda spec: new_slot(spec, "torch"))
    work = functools.partial(_fetch, held, with_weights)
    model, pushed_since = shards.together("state", work, Transfer(into=found, cut_as=_cut_as))
    fetched = Fetched(model, {}, {}, pushed_since)
    for name, value in (found.tensors or {}).items():
        if name.startswith(VALUE):
            fetched.values[name.removeprefix(VALUE)] = local_of(value).cpu()
        else:
            fetched.state[name] = value
    return fetched


def _fetch(
    held: ModelInfo, with_weights: bool, shards: Shards, transfer: Transfer
) -> tuple[ModelInfo, bool]:
    assembly, kind = Assembly(transfer.into, len(shards)), reduce_pb2.GetOptimizerStateResponse
    pushed: dict[int, bool] = {}

    def fetch_part(shard: int) -> ModelInfo:
        connection, place = shards[shard], assembly.placement(shard)
        request = reduce_pb2.GetOptimizerStateRequest(
            model=shards.name_on(shard, held.name),
            have=shards.version_on(shard, held.version if with_weights else None),
        )
        response = connection.call("Reduce/GetOptimizerState", Upload(request), kind, place)
        pushed[shard] = response.pushed_since
        part: ModelInfo = messages.result_of(response.model)
        return part

    if (model := shards.at_one_version(fetch_part)).id != held.id:
        raise model_replaced(held.name)
    assembly.check_same_tensors("their optimizer state")
    return model, pushed[0]


def fetch_writes(shards: Shards, held: ModelInfo, wait: float) -> dict[str, torch.Tensor]:
    """Returns the tensors that other workers have changed since their last step, as by clamping.

    Waits up to `wait` seconds for the open round's first contribution, which carries the changes.
    """
    found = NewTensors(lambda spec: new_slot(spec, "torch"))
    try:
        work = functools.partial(_fetch_writes, held, messages.Countdown(wait))
        shards.together("others' writes", work, Transfer(into=found))
    except ConflictError as error:
        if error.reason != "SHARDS_DIFFER":
            raise
        # The shards disagree because the round has closed meanwhile. The caller's step will be
        # stale in any case.
        return {}
    return found.tensors or {}


def _fetch_writes(
    held: ModelInfo, countdown: messages.Countdown, shards: Shards, transfer: Transfer
) -> None:
    assembly, kind = Assembly(transfer.into, len(shards)), reduce_pb2.GetWritesResponse

    def fetch_part(shard: int) -> None:
        request = reduce_pb2.GetWritesRequest(
            model=shards.name_on(shard, held.name),
            worker=shards[0].worker,
            base=shards.version_on(shard, held.version),
        )
        countdown.set(request.wait)
        shards[shard].call("Reduce/GetWrites", Upload(request), kind, assembly.placement(shard))

    shards.each(fetch_part)
    assembly.check_same_tensors("their writes")


@dataclasses.dataclass
class Restore:
    """A request to replace weights, optimizer state or the step count on the server.

    `Restore` and `SetOptimizerStateHeader` in reduce.proto explain the fields. If `state` is None,
    the server keeps its state. A request with only a `phase` changes nothing, and serves to ask
    whether other workers are training.
    """

    phase: reduce_pb2.Phase
    expected: Version | None = None
    values: Sequence[Slot] = ()
    whole: bool = False
    state: State | None = None
    steps: int | None = None
    schedule: Mapping[str, float] | None = None
    request_id: str = ""
    refreshes: int = 0


class Restored(NamedTuple):
    """The server's answer to a `Restore`."""

    # The model after the restore, or None if the server refused the restore.
    model: ModelInfo | None
    others_training: bool = False


def restore(shards: Shards, name: str, order: Restore, retry: bool = True) -> Restored:
    """Sends a restore to the first shard and, only if that shard accepts it, to the others.

    A refresh goes to all shards at once, because each asks for its own.
    """
    state = slots_of(order.state or {}, tie_dicts=False, dtensors=shards.is_team)
    transfer = Transfer([*map(_as_value, order.values), *state], cut_as=_cut_as, retry=retry)
    work = functools.partial(_restore, name, order, retry)
    # A team's ranks get the result as a plain list.
    return Restored(*shards.together("restore", work, transfer))


def _restore(
    name: str, order: Restore, retry: bool, shards: Shards, transfer: Transfer
) -> Restored:
    first_attempt, is_push = shards[0].new_attempt(), shards.several and not order.refreshes

    def send(shard: int) -> reduce_pb2.SetOptimizerStateResponse:
        header = reduce_pb2.SetOptimizerStateHeader(
            model=shards.name_on(shard, name),
            # Once the first shard has accepted weights, the other shards must accept theirs too,
            # whatever version they hold.
            expected=shards.version_on(shard, None if shard and order.values else order.expected),
            restore=reduce_pb2.Restore(
                worker=shards[0].worker,
                phase=reduce_pb2.PHASE_UNSPECIFIED if shard else order.phase,
                request_id=order.request_id,
                attempt=first_attempt,
                keep_state=order.state is None,
                whole=order.whole,
                steps=order.steps,
                schedule=order.schedule,
                metadata={merge_shards.PUSH_KEY: order.request_id} if is_push else None,
                refreshes=order.refreshes,
            ),
        )
        request = reduce_pb2.SetOptimizerStateRequest(header=header)
        parts = packed(cut(transfer.sent, shard, len(shards), _cut_as))
        kind, stamp = reduce_pb2.SetOptimizerStateResponse, request.header.restore.attempt
        return shards[shard].call(
            "Reduce/SetOptimizerState", Upload(request, parts), kind, of=stamp, retry=retry
        )

    if order.refreshes:
        answers = shards.each(send)
        return Restored(merge_shards.model([messages.result_of(each.model) for each in answers]))
    if not (first := send(0)).accepted:
        return Restored(None, first.others_training)
    answers = shards.each(lambda shard: send(shard) if shard else first)
    if all(answer.accepted for answer in answers):
        parts = [messages.result_of(answer.model) for answer in answers]
        return Restored(
            weights_calls.align_shard_versions(shards, parts)
            if order.values
            else merge_shards.model(parts)
        )
    if order.phase != reduce_pb2.PHASE_UNSPECIFIED:
        return Restored(None)
    raise ConflictError(
        f"a round of model {name!r} closed during the restore, so only some shards took the "
        "optimizer's state: call pull, and load the state again while no worker is stepping",
        "SHARDS_DIFFER",
    )


def await_copy(
    shards: Shards, name: str, holds: int, wait: float, check: Callable[[], None], retry: bool
) -> list[ModelInfo]:
    """Waits until the server's copy of a model is as new as its workers'. Returns each shard's.

    `holds` is the number of this worker's version, or 0. `check` is called now and then, and may
    raise.
    """
    deadline, kind = time.monotonic() + wait, reduce_pb2.RefreshResponse

    def await_part(shard: int) -> ModelInfo:
        connection = shards[shard]
        request = reduce_pb2.RefreshRequest(
            model=shards.name_on(shard, name), worker=connection.worker, holds=holds
        )
        request.wait.seconds = 1
        while True:
            response = connection.call("Reduce/Refresh", Upload(request), kind, retry=retry)
            if response.model.version.number >= response.wanted:
                part: ModelInfo = messages.result_of(response.model)
                return part
            check()
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"no worker sent the weights and the optimizer state of model {name!r} within "
                    f"{wait:g} s: see the other workers' logs, or raise `timeout`",
                    "ROUND_TIMED_OUT",
                )
            request.wanted = response.wanted

    return shards.each(await_part)


def others_train(shards: Shards, name: str) -> bool:
    """Returns whether another member is training the model, by sending an empty restore."""
    return restore(shards, name, Restore(reduce_pb2.PHASE_STARTING)).others_training


def is_configured(shards: Shards, name: str) -> bool:
    """Returns whether the model already has training settings on the server."""
    try:
        others_train(shards, name)
    except ConflictError as error:
        return error.reason != "NOT_CONFIGURED"
    return True


def _as_value(slot: Slot) -> Slot:
    """Renames a tensor to "value/NAME", which marks it as a weight rather than optimizer state."""
    named, alias_of = TorchSlot(VALUE + slot.spec.name, slot.value), slot.spec.alias_of
    named.spec = slot.spec._replace(name=named.spec.name, alias_of=alias_of and VALUE + alias_of)
    return named


def _cut_as(spec: Spec) -> str | None:
    """Returns the name of the parameter whose split across shards this tensor follows.

    Returns None for a step count or a description of the state, which every shard stores in full.
    """
    key, _, parameter = owner_of(spec).partition("/")
    return None if key == "step" else parameter or None
