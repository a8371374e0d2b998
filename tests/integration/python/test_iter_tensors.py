"""`iter_tensors`, which streams a model."""

import threading
import weakref

import pytest
import torch
from support.server import Server, eventually

import gradwire


def has_threads(name):
    return any(thread.name == name for thread in threading.enumerate())


def test_iter_tensors_gives_one_version_with_its_ties(client):
    w = torch.randn(30, 40).bfloat16()
    tensors = {"w": w, "empty": torch.ones(0, 2), "scalar": torch.tensor(3), "tied": w}
    version = client.push("m", tensors).version
    stream = client.iter_tensors("m")
    client.push("m", {"w": torch.ones(1)})
    pairs = list(stream)
    assert stream.version == version
    assert [name for name, _ in pairs] == ["w", "tied", "empty", "scalar"]
    assert pairs[0][1] is pairs[1][1]
    torch.testing.assert_close(dict(pairs), tensors, rtol=0, atol=0)
    assert next(client.iter_tensors("m", names="w", framework="numpy"))[1].tolist() == [1]
    with pytest.raises(gradwire.NotFoundError):
        client.iter_tensors("other")


def test_iter_tensors_holds_few_tensors_and_stops_when_it_is_dropped(client, monkeypatch):
    monkeypatch.setattr("gradwire._services.tensor_stream._BYTES_AHEAD", 1 << 20)
    made, allocate = [], gradwire.client.new_slot

    def counted(*arguments):
        made.append(weakref.ref((slot := allocate(*arguments)).value))
        return slot

    monkeypatch.setattr("gradwire.client.new_slot", counted)
    client.push("m", {str(i): torch.full([1 << 17], float(i)) for i in range(40)})
    for name, tensor in client.iter_tensors("m"):
        assert tensor.min() == int(name) == tensor.max()
        assert sum(each() is not None for each in made) <= 4
        if name == "30":
            break
    eventually(lambda: not has_threads("gradwire-pull"))
    assert len(made) <= 33


def test_iter_tensors_goes_on_after_a_restart_and_never_mixes_versions(
    connect, tmp_path, monkeypatch
):
    monkeypatch.setattr("gradwire._services.tensor_stream._BYTES_AHEAD", 0)
    server = Server(f"--state-dir={tmp_path}")
    try:
        client = connect(server.address, shared_memory=False, stream_window=1 << 20)
        client.push("m", {str(i): torch.full([1 << 20], float(i)) for i in range(10)})
        resumed, lost = client.iter_tensors("m"), client.iter_tensors("m")
        assert next(resumed)[0] == next(lost)[0] == "0"
        server.stop()
        server = Server(f"--state-dir={tmp_path}", listen=server.address)
        assert [(int(name), value[-1].item()) for name, value in resumed] == [
            (i, i) for i in range(1, 10)
        ]
        client.push("m", {"0": torch.ones(1)})
        with pytest.raises(gradwire.NotFoundError, match="keep_versions"):
            list(lost)
    finally:
        server.stop()
