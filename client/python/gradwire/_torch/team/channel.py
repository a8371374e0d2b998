"""Carries small values between the ranks of a team, over a Gloo group of its own.

The script's groups will not do: NCCL cannot wait for long, and a script may destroy its groups
before the team has left. Values travel as JSON, so nothing is unpickled.
"""

from __future__ import annotations

import base64
import dataclasses
import datetime
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from google.protobuf.message import Message

from gradwire import errors, results
from gradwire.v1 import reduce_pb2

# A message of this size, which suits a step's result, takes one collective. Others take two.
_FRAME = 2048
_HEADER = 8
# The leader may wait for a round for as long as the script likes.
_NO_LIMIT = datetime.timedelta(days=20)
_TIME_TO_MEET = datetime.timedelta(minutes=30)
_POLL = 0.01


class Channel:
    """Every rank must construct it, and call its methods, in the same order."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.rank, self.size = ranks.index(dist.get_rank()), len(ranks)
        under = torch._C._distributed_c10d.PrefixStore
        store = under(f"gradwire/{hash(tuple(ranks))}", dist.distributed_c10d._get_default_store())
        store = under(_new_name(store, self.rank, self.size), store)
        self._group: Any = dist.ProcessGroupGloo(store, self.rank, self.size, _TIME_TO_MEET)

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def gather(self, what: str, value: Any, patience: float | None = None) -> list[Any]:
        """Returns each rank's value. `patience` limits the seconds to wait for the others."""
        text = json.dumps([what, _to_json(value)]).encode()
        whole = len(text).to_bytes(_HEADER, "little") + text
        frames = self._gather_bytes(whole[:_FRAME], _FRAME, patience)
        sizes = [_HEADER + int.from_bytes(frame[:_HEADER], "little") for frame in frames]
        if max(sizes) > _FRAME:
            rests = self._gather_bytes(whole[_FRAME:], max(sizes) - _FRAME, patience)
            frames = [frame + rest for frame, rest in zip(frames, rests, strict=True)]
        said = [json.loads(frame[_HEADER:size]) for frame, size in zip(frames, sizes, strict=True)]
        for rank, (theirs, _) in enumerate(said):
            if theirs != said[0][0]:
                self.close()
                raise errors.ConflictError(
                    f"rank 0 of this team is at {said[0][0]!r} and rank {rank} at {theirs!r}: make "
                    "the same calls, in the same order, on every rank",
                    "SETTINGS_CONFLICT",
                )
        return [_from_json(each) for _, each in said]

    def gather_tensors(self, own: torch.Tensor, patience: float | None = None) -> torch.Tensor:
        """Returns the ranks' host tensors, which must have one shape, stacked."""
        stacked = own.new_empty(self.size, *own.shape)
        options = torch._C._distributed_c10d.AllgatherOptions()
        options.timeout = _NO_LIMIT if patience is None else datetime.timedelta(seconds=patience)
        try:
            if self._group is None:
                raise RuntimeError("it has been closed")
            self._group.allgather([list(stacked)], [own], options).wait()
        except RuntimeError as error:
            self.close()
            raise errors.UnavailableError(
                f"this team has lost a rank: start all its ranks again ({error})"
            ) from None
        return stacked

    def close(self) -> None:
        """Disconnects, which fails the other ranks' waits."""
        self._group = None

    def _gather_bytes(self, own: bytes, size: int, patience: float | None) -> list[bytes]:
        padded = torch.frombuffer(bytearray(own.ljust(size)), dtype=torch.uint8)
        return [row.tobytes() for row in self.gather_tensors(padded, patience).numpy()]


def _new_name(store: Any, rank: int, size: int) -> str:
    """Returns a random name that all the ranks get.

    The store may still hold the keys of ranks that torchrun has restarted, so each answer is stored
    under a key that the asker has just made up.
    """
    own = secrets.token_hex(8)
    if rank:
        store.set(f"asks/{rank}", own)
        store.wait([f"answer/{own}"], _TIME_TO_MEET)
        name: str = store.get(f"answer/{own}").decode()
        store.set(f"heard/{name}/{rank}", "")
        return name
    deadline = time.monotonic() + _TIME_TO_MEET.total_seconds()
    for other in range(1, size):
        store.wait([f"asks/{other}"], _TIME_TO_MEET)
        while not store.check([f"heard/{own}/{other}"]):
            if time.monotonic() > deadline:
                raise errors.TimedOutError(
                    f"rank {other} has not come: make this call on every rank"
                )
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
            time.sleep(_POLL)
    return own


def _to_json(value: Any) -> Any:
    """Returns numbers, strings and None as they are, and any other value as [kind, contents]."""
    if isinstance(value, results.Outcome):
        return ["Outcome", value.value]
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, results.Reduced):
        return ["Reduced", _to_json(vars(value))]
    if isinstance(value, dict):
        return ["dict", {key: _to_json(each) for key, each in value.items()}]
    if isinstance(value, list | tuple):
        return ["list", [_to_json(each) for each in value]]
    if isinstance(value, datetime.datetime):
        return ["datetime", value.isoformat()]
    if isinstance(value, errors.Error):
        return ["error", [type(value).__name__, str(value), value.reason]]
    if isinstance(value, Message):
        return [
            "message",
            [type(value).__name__, base64.b64encode(value.SerializeToString()).decode()],
        ]
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return ["result", [type(value).__name__, _to_json(fields)]]


def _from_json(value: Any) -> Any:
    return _READERS[value[0]](value[1]) if isinstance(value, list) else value


def _reduced(fields: Any) -> results.Reduced:
    vars(reduced := results.Reduced()).update(_from_json(fields))
    return reduced


_READERS: dict[str, Any] = {
    "Outcome": results.Outcome,
    "Reduced": _reduced,
    "dict": lambda entries: {key: _from_json(each) for key, each in entries.items()},
    "list": lambda entries: [_from_json(each) for each in entries],
    "datetime": datetime.datetime.fromisoformat,
    "error": lambda error: vars(errors)[error[0]](*error[1:]),
    "message": lambda message: vars(reduce_pb2)[message[0]].FromString(
        base64.b64decode(message[1])
    ),
    "result": lambda result: vars(results)[result[0]](**_from_json(result[1])),
}
