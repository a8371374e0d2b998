"""Servers with default flags that a session's tests share, one test after another."""

import contextlib
import time

import grpc

from gradwire.v1.data_pb2 import DeleteTableRequest
from gradwire.v1.data_pb2_grpc import DataStub
from support.server import STALL, Server
from support.stubs import TIMEOUT, Stubs


class SharedServers:
    """A test finds no model, table, member or open call of an earlier one.

    Groups cannot be deleted. They stay, with the memory of their results, so each test names its
    own.
    """

    def __init__(self):
        self._servers, self._in_use = [], 0

    def first(self, count):
        while len(self._servers) < count:
            self._servers.append(Server())
        self._in_use = max(self._in_use, count)
        return self._servers[:count]

    def reset(self):
        used, self._in_use = self._servers[: self._in_use], 0
        for server in used:
            if not _empties(server):
                # Something outlives its test, and must not reach the next one.
                self._servers.remove(server)
                server.stop()

    def stop(self):
        for server in self._servers:
            server.stop()


def _empties(server):
    """A server learns only later that a caller has gone, and may finish its work even then."""
    api, deadline = Stubs(server.address), time.monotonic() + STALL
    with api.channel:
        while not _sweep(api):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
    return True


def _sweep(api):
    """Deletes every model and table. Returns whether there was none, and no other call."""
    first, *parts = api.status()
    models = [part.model.model.name for part in parts if part.HasField("model")]
    tables = [part.table.name for part in parts if part.HasField("table")]
    # A call that is still ending may delete one first.
    with contextlib.suppress(grpc.RpcError):
        for name in models:
            api.delete(name)
        for name in tables:
            DataStub(api.channel).DeleteTable(DeleteTableRequest(table=name), TIMEOUT)
    return first.server.open_streams == 1 and not models and not tables
