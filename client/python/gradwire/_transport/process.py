"""Process-wide concerns: environment variables, fork safety, threads, and the tuning of malloc."""

import concurrent.futures
import ctypes
import functools
import os
import platform
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from gradwire._transport.weak_set import WeakSet
from gradwire.errors import ForkError

T = TypeVar("T")

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_handles: WeakSet[object] = WeakSet()
_held_over_fork: list[object] = []
_grpc_process: int | None = None


def variable(name: str) -> str:
    """Returns an environment variable, or "" if it is unset.

    It strips whitespace and a byte order mark, which a file written on Windows may have added.
    """
    return os.environ.get(name, "").removeprefix("\ufeff").strip()


@functools.cache
def check_extension_fits() -> None:
    """Raises ImportError if loading the extension would crash this process.

    The checkout's extension would bind to any shared protobuf library that is loaded already, as by
    the PyTorch of another conda environment, and that must be the version that it was linked with.
    The wheel's has private libraries, and fits any process.
    """
    extension = Path(__file__).with_name("_native.abi3.so")
    if sys.version_info < (3, 11) or not extension.exists():
        raise ImportError("it is not built, or Python is older than 3.11")
    if extension.with_name("_native.libs").exists():
        return
    for loaded in set(re.findall(rb"/(libprotobuf\.so\S*)", Path("/proc/self/maps").read_bytes())):
        if loaded not in extension.read_bytes():
            raise ImportError(f"it was not built for {loaded.decode()}, which is loaded")


def is_forked() -> bool:
    """Returns whether this process was forked from one that had already opened a channel."""
    return _grpc_process not in (None, os.getpid())


def check_not_forked() -> None:
    if is_forked():
        raise ForkError(
            "this process was forked after its parent had connected, and gRPC does not survive "
            'that: start it with multiprocessing.get_context("spawn"), or fork before connecting'
        )


def note_use_of_grpc() -> None:
    """Call it before opening a channel. Raises if the parent of this process has done so."""
    global _grpc_process
    check_not_forked()
    _grpc_process = os.getpid()
    # gRPC's own fork handlers cannot run while a call is open, and log a complaint at every fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


def keep_from_children(handle: T) -> T:
    """Keeps forked children from ever freeing a grpcio channel or call, and returns `handle`.

    Freeing it in a child would end it for the parent too.
    """
    _handles.add(handle)
    return handle


def _hold_handles() -> None:
    _held_over_fork.extend(_handles)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_handles,
        after_in_parent=_held_over_fork.clear,
        after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(_held_over_fork[:])),
    )


@functools.cache
def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse.

    By default, each message's buffers are returned to the kernel and must be faulted in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_TOP_PAD, 16 << 20)


def on_new_thread(work: Callable[[], T], name: str) -> concurrent.futures.Future[T]:
    """Unlike an executor, this also works while the program exits, if threads can start at all."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
