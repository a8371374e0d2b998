"""The choice between the native and the grpcio transport, and that they differ only in speed."""

import os
import random
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn, optim

import gradwire

TRANSPORTS = "native", "grpcio"
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
OTHERS = [torch.int8, torch.uint8, torch.bool, torch.int16, torch.int32, torch.int64]
OTHERS += [torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]
ENCODINGS = "none", "fp16", "bf16", "int8"

pytestmark = pytest.mark.one_transport


@pytest.fixture
def connect_on(connect, monkeypatch):
    def connect_one(transport, *arguments, **options):
        monkeypatch.setenv("GRADWIRE_TRANSPORT", transport)
        return connect(*arguments, **options)

    return connect_one


def output_of(api, program, **variables):
    environment = {**os.environ, "GRADWIRE_SERVER": api.address, "GRADWIRE_TRANSPORT": ""}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_the_variable_chooses_the_transport(connect_on):
    chosen = [connect_on(given).transport for given in ("", *TRANSPORTS)]
    assert chosen == ["native", *TRANSPORTS]
    with pytest.raises(gradwire.InvalidArgumentError, match="'fast': use 'native' or 'grpcio'"):
        connect_on("fast")


def test_grpcio_serves_beside_another_version_of_the_protobuf_library(api, tmp_path):
    (library := tmp_path / "libprotobuf.so.1.2.3").write_bytes(b"mapped")
    program = f"""
        import mmap, gradwire
        with open("{library}", "r+b") as file, mmap.mmap(file.fileno(), 0):
            print(gradwire.connect().transport)
    """
    assert output_of(api, program) == ["grpcio"]


def test_without_the_extension_grpcio_serves_unless_native_is_asked_for(connect_on, monkeypatch):
    monkeypatch.delitem(sys.modules, "gradwire._transport.native_transport", raising=False)
    monkeypatch.setitem(sys.modules, "gradwire._transport._native", None)
    assert connect_on("").transport == "grpcio"
    with pytest.raises(gradwire.UnsupportedError, match="cannot load the extension"):
        connect_on("native")


def test_the_extension_needs_neither_grpcio_nor_libtorch(api):
    program = """
        import sys, gradwire
        print(gradwire.connect().push("m", {"w": [1.0]}).accepted, "grpc" in sys.modules)
        print("libtorch" in open("/proc/self/maps").read())
        """
    assert output_of(api, program) == ["True", "False", "False"]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_arguments_win_over_the_environment(connect_on, monkeypatch, transport):
    monkeypatch.setenv("GRADWIRE_TLS_CA", "absent.crt")
    monkeypatch.setenv("GRADWIRE_CLIENT_TOKEN_FILE", "absent")
    assert connect_on(transport, tls=False, token="").list_models() == []


def test_the_interpreter_may_exit_while_daemon_threads_are_in_calls(api):
    program = """
        import atexit, threading, time
        import numpy as np, gradwire
        client, model = gradwire.connect(), {"w": np.ones(3 << 20, np.float32)}
        client.push("m", model)
        calls = [
            lambda: client.pull("absent", wait=1e9),
            lambda: client.pull("m", framework="numpy", progress=lambda *_: time.sleep(0.001)),
            lambda: client.push("m", model, compression="fp16"),
            lambda: client.all_reduce("exit", model, workers=1, overlap=True),
        ]
        def repeat(call):
            while True:
                try:
                    call()
                except (gradwire.Error, RuntimeError):
                    pass
        for call in calls:
            threading.Thread(target=repeat, args=[call], daemon=True).start()
        time.sleep(0.3)
        if CLEAR:
            atexit._clear()
        """
    for clear in "True", "False":
        assert output_of(api, program.replace("CLEAR", clear)) == []


def test_any_signal_whose_handler_raises_ends_a_wait(api):
    program = """
        import os, signal, threading, time, gradwire
        signal.signal(signal.SIGHUP, lambda *_: 1 / 0)
        client = gradwire.connect()
        def hang_up():
            while not any(g.name == "hangup" and g.open_rounds for g in client.status().groups):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGHUP)
        threading.Thread(target=hang_up).start()
        try:
            client.all_reduce("hangup", {"x": 1.0}, workers=2)
        except ZeroDivisionError:
            print(client.list_models())
        """
    assert output_of(api, program) == ["[]"]


def random_tensors(choices):
    """Tensors of every type: empty, small and of several chunks, strided and tied."""
    tensors = {}
    for dtype in FLOATS * 3 + OTHERS:
        size = choices.choice([0, 1, 1023, 1025, choices.randrange(9000)])
        values = torch.randn(size, 2) * 10 ** choices.uniform(-6, 3)
        if size > 1 and dtype in FLOATS and choices.random() < 0.3:
            values[choices.randrange(size)] = torch.tensor([0, -torch.inf])
        values = values.to(dtype)
        tensors[f"t{len(tensors)}"] = choices.choice([values, values, values.T, values[:, 0]])
    tensors["large"] = torch.randn(choices.randrange(1 << 19, 1 << 20))
    tensors = dict(choices.sample(list(tensors.items()), len(tensors)))
    return tensors | {"tied": tensors["large"], "scalar": torch.tensor(0.1)}


def bytes_of(tensor):
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
    return plain.view(torch.uint8).numpy().tobytes()


def bits_of(tensors):
    return {name: (each.dtype, each.shape, bytes_of(each)) for name, each in tensors.items()}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("seed", range(3))
def test_both_transports_send_and_receive_the_same_bits(connect_on, seed, encoding):
    torch.manual_seed(seed)
    tensors = random_tensors(random.Random(seed))
    native = connect_on("native", shared_memory=seed % 2)
    grpcio = connect_on("grpcio")
    for client in native, grpcio:
        client.push(client.transport, tensors, compression=encoding)
    stored = [bits_of(grpcio.pull(name).tensors) for name in TRANSPORTS]
    assert stored[0] == stored[1]
    assert encoding != "none" or stored[0] == bits_of(tensors)
    grpcio.push("exact", tensors)
    expected = bits_of(grpcio.pull("exact", compression=encoding).tensors)
    assert bits_of(native.pull("exact", compression=encoding).tensors) == expected
    native.pull("exact", tensors, compression=encoding)
    assert bits_of(tensors) == expected


def test_both_transports_feed_back_the_same_errors(connect_on, group):
    rounds = [
        {"a": torch.randn(5000), "n": torch.arange(3000), "b": torch.randn(70, 30).T.bfloat16()}
        for _ in range(4)
    ]
    options = {"workers": 1, "compression": "int8", "error_feedback": True}
    native, grpcio = (
        [bits_of(client.all_reduce(group + client.transport, each, **options)) for each in rounds]
        for client in map(connect_on, TRANSPORTS)
    )
    assert native == grpcio


@pytest.mark.parametrize("shards", [1, 3])
def test_a_reply_gives_the_checksums_that_a_pass_over_the_weights_would(
    addresses, connect_on, shards
):
    for shared, encoding in zip([False, True] * 2, ENCODINGS, strict=True):
        client = connect_on("native", addresses(shards), shared_memory=shared)
        sizes = {torch.float32: 700_001, torch.bfloat16: 5000, torch.float64: 3}
        model = nn.ParameterList(torch.randn(size, dtype=dtype) for dtype, size in sizes.items())
        sgd = optim.SGD(model.parameters(), 0.1)
        optimizer = client.optimizer(encoding, model, sgd, compression=encoding)
        sum(each.sum() for each in model).backward()
        assert optimizer.step().applied
        trainee = optimizer._trainee
        slots = list(trainee.replica.slots.values())
        received = [trainee._calls.checksums()[slot.address] for slot in slots]
        assert received == client._connection.transport.checksums(slots)
        model[0].data[-1] += 1
        assert trainee.replica.written() == slots[:1]
        optimizer.close()
