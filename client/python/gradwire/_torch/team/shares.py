"""Uploads and downloads one rank's shares of a team's tensors, to and from every shard."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire._services import merge_shards
from gradwire._services.shards import Shards
from gradwire._services.together import Transfer
from gradwire._tensors.device import packed, packing
from gradwire._tensors.device.runs import Run, run_of
from gradwire._tensors.error_feedback import Residuals
from gradwire._tensors.parts import spec_on
from gradwire._tensors.rows import Rows
from gradwire._tensors.torch_slots import TorchSlot, assign, local_of, new_slot
from gradwire._torch.team.division import Division
from gradwire._torch.team.leading import Held
from gradwire._transport.interface import Divisible, Part, Source, Spec, Target, Upload
from gradwire._transport.progress import meters_for
from gradwire.errors import ConflictError, UnsupportedError
from gradwire.v1 import tensor_pb2, transport_pb2


class Outgoing:
    """This rank's shares of the tensors that a call sends. All the ranks must construct it."""

    def __init__(self, transfer: Transfer, divide: Callable[[Any], Division]) -> None:
        self._transfer = transfer
        self._blocks: list[tuple[Spec, Division, Divisible]] = []
        for source in transfer.sent:
            if isinstance(source, Rows):
                raise UnsupportedError(
                    f"the gradient of {source.spec.name!r} is sparse, and a team sends dense "
                    "tensors: build the embedding with sparse=False"
                )
            division, block = divide(source), source
            if not (division.is_direct or source.spec.alias_of):
                block = TorchSlot(source.spec.name, division.block_of(_tensor_of(source)))
            self._blocks.append((source.spec._replace(shape=division.shape), division, block))

    def put(self, shards: Shards, team: tensor_pb2.TeamRank) -> None:
        transfer, kind = self._transfer, transport_pb2.PutShareResponse
        header = transport_pb2.PutShareHeader(team=team, sharded=shards.several)
        residuals, fed_back = transfer.residuals, transfer.encoding if transfer.residuals else 0

        def put_on(shard: int) -> None:
            parts = packed(self._parts(shard, len(shards), team.rank == 0), transfer.encoding)
            with (residuals or Residuals()).fed_into(parts, fed_back) as fed:
                request = transport_pb2.PutShareRequest(header=header)
                upload = Upload(request, fed, transfer.encoding, ups[shard])
                shards[shard].call("Transport/PutShare", upload, kind, retry=transfer.retry)

        with meters_for(transfer.progress, up="up") as (up, _):
            ups = merge_shards.meters(up, len(shards))
            shards.each(put_on)

    def _parts(self, shard: int, count: int, leads: bool) -> list[Source]:
        parts: list[Source] = []
        for whole, division, block in self._blocks:
            if (name := self._transfer.cut_as(whole)) is None:
                parts += [block] if leads else []
                continue
            held = spec_on(shard, count, whole, name)
            assert held.part
            low, high = held.part.first_element, held.part.first_element + held.shape[0]
            first, stop = (min(max(at, low), high) for at in division.uploaded(whole.is_buffer))
            if leads or (first < stop and not whole.alias_of):
                spec = whole._replace(shape=(stop - first,), part=Part(whole.shape, first))
                start = division.block[0]
                has_bytes = first < stop and not whole.alias_of
                parts.append(_Share(spec, has_bytes and block.part(first - start, stop - start)))
        return parts


class _Share:
    """A source that sends another's bytes under the spec of a part."""

    def __init__(self, spec: Spec, source: Any) -> None:
        self.spec, self._source = spec, source
        self.address: int = getattr(source, "address", 0)

    def run(self) -> Run | None:
        return run_of(self._source)

    def read(self) -> memoryview:
        memory: memoryview = self._source.read()
        return memory


class Incoming:
    """Receives this rank's shares of the replies that the shards hold, into a destination.

    The destination sees only this rank's own shard of each tensor.
    """

    def __init__(
        self, transfer: Transfer, replies: Sequence[Held], divide: Callable[[Spec], Division]
    ) -> None:
        self._transfer, self._replies = transfer, replies
        wholes = {spec.name: spec for reply in replies for spec in reply.specs}
        if not transfer.into.in_place and any(len(each.specs) < len(wholes) for each in replies):
            if all(each.specs for each in replies):
                raise ConflictError("the shards sent different tensors: try again", "SHARDS_DIFFER")
            wholes = {}
        self._divisions = {name: divide(spec) for name, spec in wholes.items()}
        local = tuple(s._replace(shape=self._divisions[n].local_shape) for n, s in wholes.items())
        known = transfer.into.specs
        targets = transfer.into.place(None, known if known and known == local else local)
        # `_sinks` has the target of each share. A share that is not the rank's whole shard goes to
        # a temporary tensor in `_apart`, from which `finish` builds the shard.
        self._sinks: dict[str, Target] = {}
        self._apart: list[tuple[Division, TorchSlot, Target | None]] = []
        for spec, target in zip(local, targets, strict=True):
            division = self._divisions[spec.name]
            if spec.alias_of or not math.prod(division.shape):
                continue
            if division.is_gathered or not division.is_direct:
                first, stop = division.downloaded()
                share = new_slot(spec._replace(shape=(stop - first,)), division.device)
                self._apart.append((division, share, target))
                self._sinks[spec.name] = share
            elif target is not None:
                self._sinks[spec.name] = target

    def get(self, shards: Shards, rank: int, size: int) -> None:
        write, kind = self._transfer.write, transport_pb2.GetShareResponse

        def get_from(shard: int) -> None:
            key, specs = self._replies[shard]
            ranges = [self._range_of(spec, shard) for spec in specs]
            request = transport_pb2.GetShareRequest(
                team=tensor_pb2.TeamRank(key=key, rank=rank, size=size),
                first=[first for first, _ in ranges],
                stop=[stop for _, stop in ranges],
            )
            place = packing(self._place)
            shards[shard].call("Transport/GetShare", Upload(request), kind, place, downs[shard])

        with meters_for(self._transfer.progress, down="down") as (_, down):
            downs = merge_shards.meters(write.meter(down) if write else down, len(shards))
            shards.each(get_from)

    def finish(self) -> None:
        """Completes the rank's shards from the other ranks' shares. All the ranks must call it."""
        while self._apart:
            division, share, target = self._apart.pop()
            local = division.local_of(share.value)
            if isinstance(target, TorchSlot):
                assign(target.value, local)
            elif target is not None and local.numel():
                (memory := target.open())[:] = TorchSlot(share.spec.name, local).read()
                target.commit(memory)
        tensors = self._transfer.into.tensors or {}
        for name, division in self._divisions.items():
            if division.like is not None and name in tensors:
                tensors[name] = division.whole_of(local_of(tensors[name]))

    def _range_of(self, spec: Spec, shard: int) -> tuple[int, int]:
        # Every shard has all of a tensor that is not cut, and only the first shard's copy is used.
        if spec.name not in self._sinks or (shard and self._transfer.cut_as(spec) is None):
            return 0, 0
        return self._divisions[spec.name].downloaded()

    def _place(self, _response: object, specs: tuple[Spec, ...]) -> Sequence[Target | None]:
        targets: list[Target | None] = []
        for spec in specs:
            assert spec.part
            sink, (first, stop) = self._sinks[spec.name], self._divisions[spec.name].downloaded()
            at = spec.part.first_element - first
            targets.append(
                sink if spec.shape[0] == stop - first else sink.part(at, at + spec.shape[0])
            )
        return targets


def _tensor_of(source: Any) -> torch.Tensor:
    """Returns a source's values as a tensor, even if it computes them when it is read."""
    if isinstance(value := getattr(source, "value", None), torch.Tensor):
        return value
    slot = new_slot(source.spec, "cpu")
    if slot.value.numel():
        slot.open()[:] = source.read()
    return slot.value
