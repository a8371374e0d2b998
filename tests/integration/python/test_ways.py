"""The ways that a bundle's bytes take from the native transport: shared memory and stripes."""

import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from support.bundles import any_bits, same_bits
from support.metrics import scrape
from support.relay import DOWN, UP, Relay
from support.server import BIN, ROOT, eventually
from support.sessions import regions_of
from support.stubs import together

import gradwire

pytestmark = pytest.mark.skipif(
    os.environ.get("GRADWIRE_TRANSPORT") == "grpcio", reason="grpcio has only the call's own chunks"
)
LARGE = {"w": torch.arange(6_000_001.0)}


@pytest.fixture
def server(start):
    return start("--http-listen=127.0.0.1:0", "--threads=2").server


def moved(server, way):
    return scrape(server)[f"{way}_bytes_total"]


def round_trip(client):
    client.push("m", LARGE)
    assert torch.equal(client.pull("m").tensors["w"], LARGE["w"])


def test_all_three_services_use_shared_memory(server, connect):
    client, values = connect(server.address), {"w": torch.randn(256, 1000)}
    model = torch.nn.Linear(1000, 256, bias=False)
    model.weight.grad = values["w"]
    with client.optimizer("m", model, torch.optim.SGD(model.parameters(), 1), workers=1) as sgd:
        expected = model.weight.detach() - values["w"]
        assert sgd.step().applied
    assert torch.equal(client.pull("m").tensors["weight"], expected)
    assert torch.equal(client.all_reduce("g", values, workers=1)["w"], values["w"])
    (queue := client.queue("q", 1)).put(values)
    with queue.drain() as items:
        assert torch.equal(items[0].tensors["w"], values["w"])
    first = (replay := client.replay("r", 256)).put(values)
    batch = replay.sample(256)
    assert torch.equal(batch.tensors["w"], values["w"][[int(i) - first for i in batch.ids]])
    assert moved(server, "shared") == moved(server, "sent") + moved(server, "received") > 0


@pytest.mark.parametrize("seed", range(4))
def test_any_bundle_gives_the_same_bits_by_every_way(server, connect, monkeypatch, seed):
    generator = random.Random(seed)
    types = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
    sizes = [0, 1, 3, 1025, 20_000, 300_001, 1_100_000]
    tensors = {"large": torch.randn(4_500_000)}
    for name in "abcdefghij":
        dtype, size = generator.choice(types), generator.choice(sizes)
        tensors[name] = (
            torch.randn(size).to(dtype) if dtype.is_floating_point else any_bits(dtype, size)
        )
    tensors = dict(generator.sample(list(tensors.items()), len(tensors)))
    options = {"compression": [None, "fp16", "bf16", "int8"][seed], "overlap": seed == 2}
    clients = [connect(server.address, shared_memory=False), connect(server.address)]
    monkeypatch.setenv("GRADWIRE_CONNECTIONS", "3")
    clients.append(connect(server.address, shared_memory=False))
    results = []
    for client in clients:
        client.push("m", tensors, compression=options["compression"])
        mean = client.all_reduce(client.worker, tensors, workers=1, **options)
        results.append([*client.pull("m").tensors.values(), *mean.values()])
    for other in results[1:]:
        assert all(same_bits(a, b) for a, b in zip(results[0], other, strict=True))


def test_a_non_finite_contribution_is_left_out(connect, group):
    good, bad = torch.ones(3_000_000), torch.ones(3_000_000)
    bad[-5] = torch.nan
    calls = [
        lambda client=connect(), values=values: client.all_reduce(group, {"w": values}, workers=2)  # noqa: B008
        for values in (good, bad)
    ]
    results = together(*calls)
    assert [each.outcome for each in results] == ["applied", "not_finite"]
    assert all(torch.equal(each["w"], good) for each in results)


def test_shared_memory_can_be_turned_off(server, connect, monkeypatch):
    round_trip(connect(server.address, shared_memory=False))
    monkeypatch.setenv("GRADWIRE_SHARED_MEMORY", "0")
    round_trip(connect(server.address))
    assert moved(server, "shared") == 0


@pytest.mark.parametrize("name", ["GRADWIRE_SHARED_MEMORY", "GRADWIRE_CONNECTIONS"])
def test_a_bad_variable_is_named(connect, monkeypatch, name):
    monkeypatch.setenv(name, "many")
    with pytest.raises(gradwire.InvalidArgumentError, match=name):
        connect()


def test_shared_memory_comes_back_after_a_restart_and_the_old_is_unmapped(start, connect):
    before, first = len(regions_of("self")), start().server
    round_trip(client := connect(first.address))
    first.kill()
    eventually(lambda: len(regions_of("self")) <= before)
    second = start("--http-listen=127.0.0.1:0", listen=first.address).server
    eventually(lambda: round_trip(client) or moved(second, "shared"))


def test_a_killed_client_leaves_nothing_on_the_server(server, connect):
    script = """if True:
        import os, sys, numpy, gradwire
        def die(done, total):
            if done > total // 2:
                os.kill(os.getpid(), 9)
        client, values = gradwire.connect(sys.argv[1]), {"w": numpy.ones(6_000_000, "f")}
        client.all_reduce("g", values, workers=2, progress=die)
    """
    assert subprocess.run([sys.executable, "-c", script, server.address]).returncode == -9
    assert moved(server, "shared") > 0
    eventually(lambda: not regions_of(server.process.pid))
    client = connect(server.address)
    eventually(lambda: client.status().host_memory.reserved_bytes == 0)


def in_namespaces(flags, script):
    """Runs a shell script in new namespaces, or skips the test where that is not allowed."""
    unshare = ["unshare", "--map-root-user", *flags.split()]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this user cannot make namespaces")
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    subprocess.run([*unshare, "sh", "-ec", script], check=True, timeout=100, env=environment)


def test_a_tunnel_from_another_container_does_not_pass_for_the_server(server, tmp_path):
    tunnel = Relay(server.address, listen=f"{tmp_path}/t")
    script = f"""if True:
        import fcntl, socket, struct, sys, numpy, gradwire
        sys.path.append("{ROOT}/tests")
        from support.relay import Relay
        set_flags, up = 0x8914, 1
        fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
        client = gradwire.connect(Relay("{tmp_path}/t", listen="{server.address}").address)
        client.push("m", dict(w=numpy.ones(1 << 20)))
        assert client.pull("m", framework="numpy").tensors["w"].sum() == 1 << 20
    """
    in_namespaces("--net", f"python -c '{script}'")
    tunnel.close()
    assert (moved(server, "received"), moved(server, "shared")) == (8 << 20, 0)


def test_shared_memory_needs_no_room_in_dev_shm():
    script = """if True:
        import numpy, gradwire
        with gradwire.serve() as server:
            client = gradwire.connect(server.address)
            client.push("m", {"w": numpy.ones(1 << 22)})
            total = client.pull("m", framework="numpy").tensors["w"].sum()
            maps = open("/proc/self/maps").read()
        assert total == 1 << 22 and "memfd:gradwire" in maps
    """
    in_namespaces("--mount", f"mount -t tmpfs -o size=64k shm /dev/shm; python -c '{script}'")


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_striped_transfer_is_retried_when_a_connection_breaks(
    server, connect, monkeypatch, direction
):
    monkeypatch.setenv("GRADWIRE_CONNECTIONS", "3")
    relay = Relay(server.address)
    client = connect(relay.address)
    eventually(lambda: round_trip(client) or moved(server, "striped"))
    version = client.pull("m").version.number
    relay.cut_after(direction, 18_000_000)
    round_trip(client)
    relay.close()
    assert (relay.cuts, moved(server, "shared")) == (1, 0)
    assert connect(server.address).pull("m").version.number == version + 1
