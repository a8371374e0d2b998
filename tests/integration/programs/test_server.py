"""The server as a process, and the rules that hold for every RPC."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

import grpc
import pytest
import torch
from support.bundles import chunks
from support.relay import DOWN, Relay
from support.server import BIN, SANITIZED, STALL, eventually, run
from support.stubs import Stream, Stubs, refused, reply_of, requests

from gradwire.v1 import reduce_pb2, weights_pb2

# Field 99, holding the number 1.
UNKNOWN_FIELD = b"\x98\x06\x01"


def grpcurl(*arguments):
    command = ["grpcurl", "-plaintext", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout


def test_grpcurl_lists_checks_health_and_calls(api):
    services = grpcurl(api.address, "list").split()
    assert {"gradwire.v1.Reduce", "gradwire.v1.Weights", "grpc.health.v1.Health"} <= set(services)
    for service in ("", "gradwire.v1.Reduce"):
        answer = grpcurl(
            "-d", json.dumps({"service": service}), api.address, "grpc.health.v1.Health/Check"
        )
        assert json.loads(answer) == {"status": "SERVING"}
    api.push({"w": [1.0]})
    pulled = json.loads(grpcurl("-d", '{"model": "m"}', api.address, "gradwire.v1.Weights/Pull"))
    assert pulled["chunk"]["data"] == "AACAPw=="


def test_an_unknown_field_or_value_is_never_ignored(api):
    api.train({"w": [0.0]})
    push = requests(weights_pb2.PushRequest, {"model": "m"}, chunks({"w": [1.0]}, chunk_bytes=2))
    push[1].chunk.MergeFromString(UNKNOWN_FIELD)
    step = api.step_requests({"w": [1.0]})
    step[0].header.contributor.MergeFromString(UNKNOWN_FIELD)
    delete = weights_pb2.DeleteModelRequest(model="m")
    delete.MergeFromString(UNKNOWN_FIELD)
    configure = reduce_pb2.ConfigureRequest(model="m", training={"groups": [{"sgd": {}}]})
    configure.training.groups[0].sgd.MergeFromString(UNKNOWN_FIELD)
    for call in (
        lambda: api.weights.Push(iter(push)),
        lambda: list(api.reduce.Step(iter(step))),
        lambda: api.weights.DeleteModel(delete),
        lambda: api.reduce.Configure(configure),
        lambda: api.pull(encoding=99),
        lambda: api.step({"w": [1.0]}, reply=99),
    ):
        with refused("UNIMPLEMENTED", "UNKNOWN_FIELD", "99"):
            call()
    assert api.version() == 1


def test_messages_out_of_order_or_malformed(api):
    api.train({"w": [0.0]})
    first, second = api.step_requests(None, pieces=chunks({"w": [1.0]}, chunk_bytes=2))
    for messages in ([], [second], [first, first]):
        with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "header"):
            list(api.reduce.Step(iter(messages)))
    as_bytes = api.channel.stream_stream("/gradwire.v1.Reduce/Step")
    whole = api.step_requests({"w": [1.0]}, weight=0)[0].SerializeToString()
    for before in ([], [first.SerializeToString()], [whole]):
        for garbage in (b"\xff" * 100, bytes(5 * 2**20)):
            with pytest.raises(grpc.RpcError):
                list(as_bytes(iter([*before, garbage])))
    assert api.version() == 1


def test_sigterm_ends_every_call_and_exits_cleanly(start):
    api = start()
    api.train({"w": torch.zeros(2**23)}, round={"size": 2})
    waiting = api.start_step({}, "a")
    half_sent = Stream(api.reduce.Step).send(*api.step_requests({"w": torch.ones(2**23)}, "b")[:2])
    stalled = Stubs(api.address, [("grpc.http2.bdp_probe", 0)]).start_pull()
    next(stalled)
    member = api.join("c")
    api.await_calls(4)
    api.server.stop()
    for call in (waiting.result, lambda: list(half_sent.call), lambda: list(member)):
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            call()
    half_sent.close()


def test_waiting_and_idling_outlast_many_keepalives(start):
    api = start(f"--keepalive={STALL}", f"--idle-timeout={STALL}")
    api.train({"w": [0.0]}, model="alone")
    api.train({"w": [0.0]}, round={"size": 2})
    pings = {
        "keepalive_time_ms": 100,
        "keepalive_permit_without_calls": 1,
        "http2.max_pings_without_data": 0,
    }
    pinger = Stubs(api.address, [(f"grpc.{name}", value) for name, value in pings.items()])
    step = api.step_requests({"w": [1.0]}, model="alone")
    idle = Stream(pinger.reduce.Step).send(*step)
    assert reply_of(idle.call).outcome == "APPLIED"
    waiting = Stream(pinger.reduce.Step).send(*api.step_requests({"w": [1.0]}))
    eventually(lambda: api.model_status().open_round.arrived)
    time.sleep(3 * STALL)
    api.step({"w": [1.0]}, "b")
    assert reply_of(waiting.call).outcome == "APPLIED"
    assert reply_of(idle.send(*step).call).tensors["w"].item() == -2
    waiting.close(), idle.close()


def test_a_ping_has_little_of_a_download_to_wait_behind(start):
    api = start("--keepalive=1000")
    api.push({"w": torch.zeros(8 << 20)})
    port = f":{int(api.address.split(':')[1]):04X}"

    def queued():
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        sockets = map(str.split, tables.splitlines())
        return max(int(each[4].split(":")[0], 16) for each in sockets if each[1].endswith(port))

    wide_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64 << 20)]
    with contextlib.closing(Relay(api.address)) as relay:
        relay.stall_after(DOWN, 8 << 20)
        download = Stubs(relay.address, wide_window).start_pull()
        next(download)
        eventually(lambda: relay.cuts and queued() > 1 << 17)
        time.sleep(0.3)
        assert queued() < 1 << 20


def test_a_second_server_on_the_same_port_fails(api):
    second = run("gradwire-server", "--listen", api.address)
    assert (second.returncode, second.stdout) == (1, "")
    assert "the port is taken" in second.stderr


def test_auto_logs_what_it_chose(start):
    api = start(env={"CUDA_VISIBLE_DEVICES": ""})
    assert api.status()[0].server.device == "cpu"
    assert "on cpu, because" in api.server.log()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--device=cuda", "--device cpu"),
        ("--device=cuda:1", "--device cpu"),
        ("--device=tpu", "auto, cpu, cuda or cuda:N"),
        ("--listen=50051", "HOST:PORT"),
        ("--listen=127.0.0.1:99999", "HOST:PORT"),
        ("--memory-limit=8", "8GiB"),
        ("--memory-limit=lots", "--memory-limit"),
        ("--threads=0", "--threads"),
        ("--idle-timeout=nan", "--idle-timeout"),
    ],
)
def test_a_bad_flag_says_what_to_do(flag, words):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GRADWIRE_LISTEN": "127.0.0.1:0"}
    result = run("gradwire-server", flag, env=env)
    assert result.returncode > 0
    assert words in result.stderr


@pytest.mark.skipif(SANITIZED, reason="a sanitizer needs all of the address space")
def test_threads_that_the_system_refuses_end_the_server_with_advice():
    # Stacks of 1 GiB in 64 GiB of addresses, since root is exempt from the limit on processes.
    limited = 'ulimit -s 1048576 && ulimit -v 67108864 && exec "$@"'
    server = [BIN / "gradwire-server", "--listen=127.0.0.1:0", "--device=cpu", "--threads=1024"]
    result = subprocess.run(
        ["sh", "-c", limited, "sh", *server], capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "cannot start 1024 threads" in result.stderr
    assert "lower --threads" in result.stderr


@pytest.mark.parametrize(
    ("text", "size"), [("8G", 8e9), ("8gib", 2**33), ("1.5 GiB", 3 * 2**29), ("512Mi", 2**29)]
)
def test_flags_come_from_the_environment_too(start, text, size):
    api = start("--threads=3", env={"GRADWIRE_MEMORY_LIMIT": text, "GRADWIRE_THREADS": "5"})
    status = api.status()[0].server
    assert (status.host_memory.limit_bytes, status.threads) == (size, 3)


def test_a_callers_text_cannot_forge_a_log_line(start):
    api = start("--log-level=debug")
    api.train({"w": [0.0]})
    with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH"):
        api.step({"x\nFORGED \x1b[31m": [1.0]})
    log = eventually(lambda: "FORGED" in api.server.log() and api.server.log())
    assert "\nFORGED" not in log
    assert "\x1b" not in log
