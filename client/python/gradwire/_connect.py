"""Implements `gradwire.connect`, which checks its arguments and builds a `Client`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import time
from collections.abc import Sequence

from gradwire._services import worker_name
from gradwire._services.shards import Shards
from gradwire._transport import messages, process
from gradwire._transport.connection import Connection
from gradwire._transport.credentials import choose_token
from gradwire._transport.process import variable
from gradwire._transport.settings import Settings
from gradwire._transport.tls import FilePath, Tls
from gradwire.client import Client
from gradwire.errors import UnsupportedError
from gradwire.v1 import admin_pb2

_MAX_NAME_BYTES = 128
_MAX_SHARDS = 256
_ADDRESS = re.compile(r"([\w.-]+|\[[\w.:%-]+\]):(\d{1,5})", re.ASCII)


def connect(
    address: str | Sequence[str] | None = None,
    *,
    worker: str | None = None,
    token: str | None = None,
    token_file: FilePath | None = None,
    tls: bool | FilePath | Tls | None = None,
    connect_timeout: float = 30,
    retry_timeout: float = 60,
    keepalive: float = 10,
    stream_window: int = 8 << 20,
    keep_freed_memory: bool = True,
    shared_memory: bool = True,
) -> Client:
    """Connects to a Gradwire server, and returns a `Client`.

    address: "HOST:PORT". The default is $GRADWIRE_SERVER, or else 127.0.0.1:50051. To use shards,
        give a list of addresses, or one string with commas between them. Every client of a model
        must list the shards in the same order.
    worker: This worker's name. The server sums contributions in name order, so fixed names make
        results reproducible bit for bit. Under torchrun, SLURM or an indexed Kubernetes job, the
        default is made from the rank and the job. Otherwise it is made from the host name, the
        process id and a random suffix. A token that is limited to a name gives that name.
    token: A bearer token. The default is $GRADWIRE_TOKEN.
    token_file: A file that holds the token. It is read again when the server refuses the token. The
        default is $GRADWIRE_CLIENT_TOKEN_FILE.
    tls: True to trust the public certificate authorities, the path of a CA's certificate, or a
        `Tls`. The default comes from $GRADWIRE_TLS_CA, $GRADWIRE_CLIENT_CERT and
        $GRADWIRE_CLIENT_KEY; if none of them is set, TLS is off. The files are read again after a
        lost connection.
    connect_timeout: Seconds that this call waits for the server to answer.
    retry_timeout: Seconds that a later call keeps retrying once the server is unreachable.
    keepalive: Seconds between pings. The server's host has that long to acknowledge one, and the
        server six times as long to answer.
    stream_window: How many bytes one call may have in flight toward this client, from 2 MiB to 1
        GiB. Set it to 1.5 times the link's bandwidth-delay product. The default fills a 1 Gbit/s
        link that has a 40 ms round trip.
    keep_freed_memory: Makes glibc keep some freed memory for reuse, which speeds up large
        transfers. This affects the whole process.
    shared_memory: Moves large tensors through shared memory if the server is on this host. Only the
        native transport can. Setting $GRADWIRE_SHARED_MEMORY to 0 also turns it off.
    """
    if address is None:
        address = variable("GRADWIRE_SERVER") or "127.0.0.1:50051"
    addresses = _addresses(address)
    name, claim = worker_name.choose(worker)
    settings = Settings(
        "",
        name,
        messages.seconds("retry_timeout", retry_timeout),
        messages.seconds("keepalive", keepalive),
        messages.count("stream_window", stream_window) or 0,
        bool(shared_memory),
        _tls(tls),
        *choose_token(token, token_file),
    )
    shards = Shards(Connection(dataclasses.replace(settings, address=each)) for each in addresses)
    shards.name_claim = claim
    if keep_freed_memory:
        process.keep_freed_memory()
    try:
        timeout = messages.seconds("connect_timeout", connect_timeout)
        deadline = time.monotonic() + timeout
        for connection in shards:
            connection.await_server(timeout)
            timeout = max(round(deadline - time.monotonic()), 1)
        if worker is None and settings.token:
            name = _name_for_token(shards[0])
            for connection in shards:
                connection.rename(name)
    except BaseException:
        shards.close()
        raise
    return Client(shards)


def _name_for_token(connection: Connection) -> str:
    """Returns the connection's default name, unless its token is limited to other names."""
    request, kind = admin_pb2.GetIdentityRequest(), admin_pb2.GetIdentityResponse
    own, allowed = connection.worker, ""
    with contextlib.suppress(UnsupportedError):
        allowed = connection.ask("Admin/GetIdentity", request, kind).worker
    if allowed and not allowed.endswith("*"):
        return allowed
    start = allowed.removesuffix("*")
    return own if own.startswith(start) else (start + own)[:_MAX_NAME_BYTES]


def _addresses(given: object) -> list[str]:
    """Parses and validates the `address` argument into one address for each shard."""
    listed = (
        [each for each in given.split(",") if each.strip()] if isinstance(given, str) else given
    )
    if not isinstance(listed, list | tuple) or not 0 < len(listed) <= _MAX_SHARDS:
        raise messages.invalid(
            f"the server's address cannot be {given!r}: give HOST:PORT, or a list of the addresses "
            f"of up to {_MAX_SHARDS} shards"
        )
    addresses: list[str] = []
    for each in listed:
        found = _ADDRESS.fullmatch(each.strip()) if isinstance(each, str) else None
        if not found or int(found[2]) > 65535:
            raise messages.invalid(
                f"the server's address, {each!r}, is not HOST:PORT, such as '127.0.0.1:50051'"
            )
        if each.strip() in addresses:
            raise messages.invalid(f"{each!r} is listed twice: give each shard its own server")
        addresses.append(each.strip())
    return addresses


def _tls(given: bool | FilePath | Tls | None) -> Tls | None:
    """Resolves the `tls` argument and its environment variables. None means no TLS."""
    if given is None:
        names = "GRADWIRE_TLS_CA", "GRADWIRE_CLIENT_CERT", "GRADWIRE_CLIENT_KEY"
        files = [variable(name) or None for name in names]
        return Tls(*files) if any(files) else None
    if isinstance(given, bool):
        return Tls() if given else None
    return given if isinstance(given, Tls) else Tls(given)
