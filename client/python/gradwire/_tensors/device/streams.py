"""Streams and events, for any device that PyTorch gives them. `torch.cpu` has stand-ins."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def device_type() -> str | None:
    """Returns the type of the GPUs that this process has begun to use, if any."""
    for kind in "cuda", "xpu":
        if (module := getattr(sys.modules.get("torch"), kind, None)) and module.is_initialized():
            return kind
    return None


def current() -> list[Any]:
    """Returns this thread's current stream on each GPU."""
    if (kind := device_type()) in (None, "cpu"):
        return []
    module = _module(kind)
    return [module.current_stream(index) for index in range(module.device_count())]


def adopt(streams: Sequence[Any]) -> None:
    """Makes another thread's current streams those of this thread."""
    for stream in streams:
        # Setting a stream takes memory on its GPU, which this process may not be using.
        if (module := _module(stream.device.type)).current_stream(stream.device) != stream:
            module.set_stream(stream)


def current_on(device: torch.device) -> Any:
    return _module(device.type).current_stream(device)


def record(device: torch.device) -> Any:
    """Returns an event that follows the work queued so far on the device's current stream."""
    event = _module(device.type).Event()
    event.record(current_on(device))
    return event


@contextlib.contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the device's side stream, which does not wait for the caller's work."""
    module = _module(device.type)
    # Unless the device is chosen first, leaving the stream would take memory on the first GPU.
    chosen = contextlib.nullcontext() if device.type == "cpu" else module.device(device)
    with chosen, module.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: torch.device) -> Any:
    # All threads share one, because PyTorch caches device memory for each stream.
    return _module(device.type).Stream(priority=-1)


def _module(kind: Any) -> Any:
    return getattr(sys.modules["torch"], kind)
