import pytest
from support.server import Server

import gradwire


class Cluster:
    """Three servers, and clients named a, b, c... of them."""

    def __init__(self, addresses):
        self.addresses, self._clients = addresses, []

    def connect(self, addresses=None, **options):
        options.setdefault("worker", chr(ord("a") + len(self._clients)))
        self._clients.append(gradwire.connect(addresses or self.addresses, **options))
        return self._clients[-1]

    def disconnect(self):
        while self._clients:
            self._clients.pop().close()


class DurableCluster(Cluster):
    """Its servers have state folders, and come back on their ports."""

    def __init__(self, folder):
        self._flags = [[f"--state-dir={folder}/{i}", "--device=cpu"] for i in range(3)]
        self.servers = [Server(*flags) for flags in self._flags]
        super().__init__([server.address for server in self.servers])

    def restart(self, shard, crash=False):
        (self.servers[shard].kill if crash else self.servers[shard].stop)()
        self.servers[shard] = Server(*self._flags[shard], listen=self.addresses[shard])

    def stop(self):
        self.disconnect()
        for server in self.servers:
            server.stop()


@pytest.fixture
def cluster(addresses):
    cluster = Cluster(addresses(3))
    yield cluster
    cluster.disconnect()


@pytest.fixture
def durable(tmp_path):
    cluster = DurableCluster(tmp_path)
    yield cluster
    cluster.stop()


@pytest.fixture
def group(request):
    return f"g{abs(hash(request.node.nodeid))}"
