import gc
import sys

import pytest
import torch
from support.server import Server
from support.stubs import Stubs

from gradwire.v1.data_pb2 import DeleteTableRequest
from gradwire.v1.data_pb2_grpc import DataStub

torch.set_num_threads(1)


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


@pytest.fixture(scope="session")
def _shared_server():
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def api(_shared_server):
    """Stubs for a server with default flags and no models."""
    stubs = Stubs(_shared_server.address)
    yield stubs
    for part in stubs.status():
        if part.HasField("model"):
            stubs.delete(part.model.model.name)
        if part.HasField("table"):
            DataStub(stubs.channel).DeleteTable(DeleteTableRequest(table=part.table.name))
    stubs.channel.close()
