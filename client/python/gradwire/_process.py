"""What using gRPC means for the process as a whole."""

import ctypes
import functools
import os
import platform
import weakref

import grpc

from gradwire.errors import ForkError

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_channels: weakref.WeakSet[grpc.Channel] = weakref.WeakSet()
_grpc_process: int | None = None


def is_forked() -> bool:
    return _grpc_process not in (None, os.getpid())


def check_not_forked() -> None:
    if is_forked():
        raise ForkError(
            "this process was forked after its parent had connected, and gRPC does not survive "
            'that: start it with multiprocessing.get_context("spawn"), or fork before connecting'
        )


def open_channel(address: str, options: dict[str, int]) -> grpc.Channel:
    global _grpc_process
    check_not_forked()
    _grpc_process = os.getpid()
    channel = grpc.insecure_channel(address, list(options.items()))
    _channels.add(channel)
    return channel


def _leak_channels() -> None:
    """A child that freed its copy of a channel would shut down the parent's socket."""
    for channel in _channels:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_channels)


@functools.cache
def keep_freed_memory() -> None:
    """By default each message's buffers go back to the kernel, and are faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_TOP_PAD, 16 << 20)
