"""Converts callers' arguments to protobuf messages, and messages to the classes in `results`.

A `keyword` parameter is the name of the caller's argument, for use in error messages.
"""

from __future__ import annotations

import functools
import math
import numbers
import operator
import reprlib
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, Literal, TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message

from gradwire import results
from gradwire._transport.codec import TOPK
from gradwire.errors import InvalidArgumentError
from gradwire.v1 import admin_pb2, reduce_pb2, tensor_pb2

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Compression = Literal["none", "fp16", "bf16", "int8", "topk"] | None
Reply = Literal["wait", "latest", "none"]
Combine = Literal["mean", "median", "trimmed_mean"]

_CENTURY = 100 * 365 * 86400
_ENCODINGS = {
    "none": tensor_pb2.ENCODING_UNSPECIFIED,
    "fp16": tensor_pb2.ENCODING_FP16,
    "bf16": tensor_pb2.ENCODING_BF16,
    "int8": tensor_pb2.ENCODING_INT8,
    "topk": TOPK,
}
_REPLIES = {
    "wait": reduce_pb2.REPLY_UNSPECIFIED,
    "latest": reduce_pb2.REPLY_LATEST,
    "none": reduce_pb2.REPLY_NONE,
}
_COMBINES = {
    "mean": reduce_pb2.COMBINE_UNSPECIFIED,
    "median": reduce_pb2.COMBINE_MEDIAN,
    "trimmed_mean": reduce_pb2.COMBINE_TRIMMED_MEAN,
}


def invalid(message: str) -> InvalidArgumentError:
    return InvalidArgumentError(message, "INVALID_REQUEST")


def build(kind: type[M], /, **fields: Any) -> M:
    """Returns `kind(**fields)`. Unlike protobuf's own errors, an error names the bad field."""
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        if len(fields) > 1:
            for name, value in fields.items():
                build(kind, **{name: value})
        name, value = next(iter(fields.items()))
        need = "keys and values must be strings" if name == "metadata" else error
        raise invalid(f"{name} cannot be {reprlib.repr(value)}: {need}") from None


def choose(keyword: str, value: object, choices: Mapping[str, T]) -> T:
    """Looks up `value` in `choices`, ignoring case, or raises an error that lists the choices."""
    if (key := str(value).lower()) in choices:
        return choices[key]
    raise invalid(f"{keyword} cannot be {value!r}: use {', '.join(map(repr, choices))}")


def encoding(compression: Compression, otherwise: Compression = None) -> int:
    """Returns the protocol's Encoding for `compression`, or for `otherwise` if that is None."""
    if (found := round_encoding(compression, otherwise)) == TOPK:
        raise invalid(
            "topk leaves most elements for later rounds, so only a step or an all-reduce can use "
            "it: choose another compression"
        )
    return found


def round_encoding(compression: Compression, otherwise: Compression = None) -> int:
    """Like `encoding`, for a contribution to a round or for its reply. It may return TOPK."""
    return choose("compression", otherwise if compression is None else compression, _ENCODINGS)


def ask_for(wanted: int) -> int:
    """Returns the value with which a request asks for its reply to be encoded as `wanted`.

    INT8 becomes INT8_ALL, which also applies to 16-bit floats. The reply to TOPK has no encoding.
    """
    if wanted == TOPK:
        return tensor_pb2.ENCODING_UNSPECIFIED
    return tensor_pb2.ENCODING_INT8_ALL if wanted == tensor_pb2.ENCODING_INT8 else wanted


def one_encoding(field: Compression, compression: Compression) -> int:
    """Returns the reply encoding of a call that accepts either `encoding` or `compression`."""
    if None not in (field, compression):
        raise invalid("`encoding` and `compression` are one setting: give only one")
    return ask_for(encoding(field, compression))


def reply(name: Reply) -> int:
    return choose("reply", name, _REPLIES)


def number(keyword: str, value: Any) -> float:
    """Converts `value` to a float. It may be a tensor with one element, such as a loss."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise invalid(f"{keyword} must be one number, not {reprlib.repr(value)}") from None


def seconds(keyword: str, value: float) -> float:
    """Validates a time in seconds, and caps it at a century so that math.inf is usable."""
    if math.isnan(value := number(keyword, value)) or value < 0:
        raise invalid(f"{keyword} cannot be {value}: give seconds, or math.inf for no limit")
    return min(value, _CENTURY)


def duration(keyword: str, value: float | None) -> Duration | None:
    if value is None:
        return None
    whole, nanos = divmod(round(seconds(keyword, value) * 1e9), 10**9)
    return Duration(seconds=whole, nanos=nanos)


class Countdown:
    """Tracks the remaining time of a wait, so that a retry does not start the wait over."""

    def __init__(self, wait: float) -> None:
        self._deadline = time.monotonic() + seconds("wait", wait)

    def set(self, field: Duration) -> None:
        """Writes the remaining time to a request's Duration field."""
        field.FromNanoseconds(round(max(self._deadline - time.monotonic(), 0) * 1e9))


def whole(count: float | None) -> float | None:
    """Converts a float such as 1e6 to an int. Any other value is returned unchanged."""
    return int(count) if isinstance(count, float) and count.is_integer() else count


def count(keyword: str, value: Any) -> int | None:
    """Validates a positive count, or None. It refuses 0, which the protocol reads as unset."""
    if value is not None and not (
        isinstance(value := whole(value), numbers.Integral) and int(value) > 0
    ):
        raise invalid(f"{keyword} cannot be {value!r}: give a count from 1 upward, or None")
    return None if value is None else int(value)


def bound(keyword: str, value: Any) -> float | None:
    """Validates an upper bound, or None. It refuses 0, which the protocol reads as unset."""
    if value is not None and not 0 < (value := number(keyword, value)) < math.inf:
        raise invalid(f"{keyword} cannot be {value}: give a finite number above 0, or None")
    return None if value is None else float(value)


def version(value: results.Version | int | None) -> tensor_pb2.Version | None:
    if isinstance(value, results.Version):
        return build(tensor_pb2.Version, number=value.number, epoch=value.epoch)
    if value is None or isinstance(value, numbers.Integral):
        return None if value is None else build(tensor_pb2.Version, number=value)
    raise invalid(f"a version cannot be a {type(value).__name__}: pass a result's `.version`")


def round_policy(
    workers: int | None,
    min_workers: int | None,
    timeout: float | None,
    sum: bool,
    overlap: bool,
    combine: Combine,
    max_norm: float | None,
    max_weight: float | None,
) -> reduce_pb2.RoundPolicy:
    workers, min_workers = count("workers", workers), count("min_workers", min_workers)
    timeout_message = duration("timeout", timeout)
    return build(
        reduce_pb2.RoundPolicy,
        size=workers,
        min_size=min_workers,
        timeout=timeout_message,
        sum=sum,
        overlap=overlap,
        combine=choose("combine", combine, _COMBINES),
        max_norm=bound("max_norm", max_norm),
        max_weight=bound("max_weight", max_weight),
    )


def contributor(
    identity: dict[str, Any], weight: float, metrics: Mapping[str, Any] | None
) -> reduce_pb2.Contributor:
    if not isinstance(metrics or {}, Mapping):
        raise invalid('metrics must be a dict, such as {"loss": loss}')
    return build(
        reduce_pb2.Contributor,
        **identity,
        weight=number("weight", weight),
        metrics={name: number(f"the metric {name!r}", v) for name, v in (metrics or {}).items()},
    )


def fields_of(message: Message) -> dict[str, Any]:
    """Returns a message's fields as Python values. An absent optional field becomes None."""
    fields: dict[str, Any] = {}
    for name, optional, convert in _conversions(message.DESCRIPTOR):
        if optional and not message.HasField(name):
            fields[name] = None
        else:
            fields[name] = convert(getattr(message, name)) if convert else getattr(message, name)
    return fields


def result_of(message: Message) -> Any:
    """Converts a message to an instance of the class of the same name in `results`."""
    return getattr(results, message.DESCRIPTOR.name)(**fields_of(message))


def _results_of(messages: Iterable[Message]) -> list[Any]:
    return [result_of(message) for message in messages]


_OUTCOMES = {reduce_pb2.Outcome.Value(f"OUTCOME_{each.name}"): each for each in results.Outcome}
_EVENT_KINDS = {
    admin_pb2.WorkerEventKind.Value(f"WORKER_EVENT_KIND_{each.name}"): each
    for each in results.WorkerEventKind
}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "Duration": lambda span: span.seconds + span.nanos / 1e9,
    "Timestamp": lambda when: datetime.fromtimestamp(when.seconds + when.nanos / 1e9, timezone.utc),
    "Outcome": _OUTCOMES.__getitem__,
    "WorkerEventKind": _EVENT_KINDS.__getitem__,
}


@functools.cache
def _conversions(descriptor: Any) -> list[tuple[str, bool, Callable[[Any], Any] | None]]:
    """Returns each field's name, whether it may be absent, and its converter, if it needs one."""

    def conversion(field: Any) -> Callable[[Any], Any] | None:
        # This detects a repeated field. No direct test for one works in every protobuf release.
        if not field.has_presence and field.default_value == []:
            if not field.message_type:
                return operator.itemgetter(slice(None))
            return dict if field.message_type.GetOptions().map_entry else _results_of
        kind = field.message_type or field.enum_type
        return _CONVERSIONS.get(kind.name, result_of) if kind else None

    return [(field.name, field.has_presence, conversion(field)) for field in descriptor.fields]
