import gc
import signal
import sys
import weakref
from unittest import mock

import pytest
import torch
from support.server import Server
from support.shared_servers import SharedServers
from support.stubs import Stubs

from gradwire._transport.connection import Connection

torch.set_num_threads(1)
# A run in the background starts with Ctrl-C ignored, and so would every process that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


_frozen_modules = 0


@pytest.fixture(autouse=True)
def _freeze_imports():
    """An optimizer's first step searches the heap for schedulers, and skips what is frozen."""
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + 100:
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def start():
    """Starts a server with the given flags, and returns stubs for it, with it as `.server`."""
    started = []

    def start_server(*flags, **options):
        server = Server(*flags, **options)
        stubs = Stubs(server.address)
        stubs.server = server
        started.append(stubs)
        return stubs

    yield start_server
    for stubs in started:
        stubs.server.stop()
        stubs.channel.close()


@pytest.fixture(autouse=True)
def _leave_nothing_behind(_shared):
    """Ends what a test leaves open. Its clients would otherwise rejoin, retry and log for ever."""
    made, connect = [], Connection.__init__

    def note(connection, *arguments):
        connect(connection, *arguments)
        made.append(weakref.ref(connection))

    with mock.patch.object(Connection, "__init__", note):
        yield
    for reference in made:
        if connection := reference():
            connection.close()
    _shared.reset()


@pytest.fixture(scope="session")
def _shared():
    servers = SharedServers()
    yield servers
    servers.stop()


@pytest.fixture
def api(_shared):
    """Stubs for a server with default flags and no models."""
    stubs = Stubs(_shared.first(1)[0].address)
    with stubs.channel:
        yield stubs


@pytest.fixture
def addresses(_shared):
    """Returns the addresses of so many servers like that of `api`, which is the first."""
    return lambda count: [server.address for server in _shared.first(count)]
