import random
import sys

import numpy as np
import pytest
import torch
from support.bundles import BF16, DTYPES, FP16, INT8, Buffer, any_bits, fits, same_bits
from torch import nn

import gradwire


def test_every_type_and_odd_shape_keeps_its_bits(client, api):
    shapes = [(), (1,), (0,), (3, 0), (2, 3)]
    sent = {
        f"{dtype} {shape} é": any_bits(dtype, *shape)
        for dtype in DTYPES
        for shape in shapes
        if fits(dtype, shape)
    }
    client.push("m", sent)
    for received in client.pull("m").tensors, api.pull().tensors:
        assert list(received) == list(sent)
        assert all(same_bits(received[name], sent[name]) for name in sent)


def test_random_bundles_cross_chunk_boundaries(client, api):
    draw = random.Random(0)
    for _ in range(6):
        sizes = [draw.choice([0, 1, 1023, 524287, 524288, 524289, 700001]) for _ in range(4)]
        sent = {
            "odd": any_bits(torch.uint8, 3),
            **{str(i): torch.randn(n) for i, n in enumerate(sizes)},
        }
        client.push("m", sent)
        torch.testing.assert_close(api.pull().tensors, sent, rtol=0, atol=0)
        torch.testing.assert_close(client.pull("m").tensors, sent, rtol=0, atol=0)


@pytest.mark.parametrize("with_torch", [True, False])
@pytest.mark.parametrize(
    ("compression", "encoding"), [("fp16", FP16), ("bf16", BF16), ("int8", INT8)]
)
def test_the_codecs_give_the_servers_bits(
    client, api, monkeypatch, compression, encoding, with_torch
):
    largest = torch.finfo(torch.float32).max
    sent = {
        "scaled": torch.randn(1300, 1024) * torch.logspace(-44, 37, 1300)[:, None],
        "any": any_bits(torch.float32, 300_001),
        "edges": torch.tensor([largest, -largest, torch.inf, -torch.inf, torch.nan, -0.0, 70000]),
        "double": torch.randn(2049, dtype=torch.float64),
        "scalar": torch.tensor(1e-9),
        "zeros": torch.zeros(1025),
        "exact": torch.tensor([2**53 + 1]),
    }
    api.push(sent, "exact")
    expected = api.pull("exact", encoding=encoding).tensors
    with monkeypatch.context() as patch:
        if not with_torch:
            patch.delitem(sys.modules, "torch")
        client.push("m", {k: v.numpy() for k, v in sent.items()}, compression=compression)
        decoded = client.pull("exact", compression=compression, framework="numpy").tensors
    for found in api.pull().tensors, {k: torch.from_numpy(v) for k, v in decoded.items()}:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert all(torch.equal(expected[name].isfinite(), sent[name].isfinite()) for name in sent)


def test_compression_refuses_to_make_a_value_infinite(client):
    with pytest.raises(gradwire.InvalidArgumentError, match=r"['\"]big['\"] holds a value beyond"):
        client.push("m", {"first": np.ones(2**21), "big": np.array([1e300])}, compression="fp16")
    assert client.list_models() == []


LAYOUTS = {
    "transposed": lambda: torch.randn(4, 3).t(),
    "strided": lambda: torch.randn(10)[::3],
    "channels-last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "offset": lambda: torch.randn(10)[3:],
    "conjugate": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "parameter": lambda: nn.Parameter(torch.randn(3, 2).t()),
    "inference": torch.inference_mode()(lambda: torch.randn(3, 2).t()),
    "fortran": lambda: np.asfortranarray(torch.randn(3, 4).numpy()),
    "big-endian": lambda: torch.randn(5).numpy().astype(">f4"),
    "reversed": lambda: torch.randn(5).numpy()[::-1],
}
if torch.cuda.is_available():
    LAYOUTS["cuda"] = lambda: torch.randn(4, 3, device="cuda").t()


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_a_source_and_a_target(client, make):
    source, target = make(), make()
    client.push("m", {"w": source})
    assert client.pull("m").tensors["w"].tolist() == source.tolist()
    assert client.pull("m", into={"w": target}).tensors["w"] is target
    assert target.tolist() == source.tolist()


def test_numbers_lists_and_bytes_are_arrays(client):
    client.push("m", {"n": 3, "list": [1.5, 2], "log": b"ab"})
    tensors = client.pull("m", framework="numpy").tensors
    assert (tensors["n"], tensors["list"].tolist(), bytes(tensors["log"])) == (3, [1.5, 2], b"ab")
    assert tensors["list"].flags.writeable


def tied():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    model.head.weight = model.embed.weight
    return model


def test_ties_travel_once_and_load_into_tied_and_untied_models(client):
    source = tied()
    assert client.push("m", source.state_dict()).model.size_bytes == 24
    tensors = client.pull("m").tensors
    assert tensors["head.weight"] is tensors["embed.weight"]
    for target in tied().state_dict(), {name: torch.zeros(3, 2) for name in tensors}:
        client.pull("m", into=target)
        torch.testing.assert_close(target, source.state_dict())
    client.push("m", {name: torch.randn(3, 2) for name in tensors})
    with pytest.raises(gradwire.InvalidArgumentError, match="tied here but not on the server"):
        client.pull("m", into=source)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"fc.weight": torch.zeros(3, 2)}, r"float32 \(2, 3\) on the server and float32 \(3, 2\)"),
        ({"fc.weight": torch.zeros(2, 3).double()}, "float64"),
        ({"module.fc.weight": torch.zeros(2, 3)}, "nearest name is 'module.fc.weight'"),
        ({"fc.weight": torch.zeros(2, 3), "extra": torch.zeros(1)}, "this model has 'extra'"),
    ],
)
def test_a_pull_into_another_model_changes_nothing(client, second, words):
    client.push("m", {"first": torch.ones(2), "fc.weight": torch.ones(2, 3)})
    target = {"first": torch.zeros(2), **second}
    with pytest.raises(gradwire.InvalidArgumentError, match=words) as caught:
        client.pull("m", into=target)
    assert caught.value.reason == "TENSOR_MISMATCH"
    assert not any(tensor.any() for tensor in target.values())


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (torch.ones(1), "dict from names to tensors"),
        ({1: torch.ones(1)}, "name must be text"),
        ({"\udc80": torch.ones(1)}, "name must be text"),
        ({"x" * 2**21: torch.ones(1)}, "too long"),
        ({"model": {"w": torch.ones(1)}}, "flatten a nested dict"),
        ({"w": "text"}, "encode text as bytes"),
        ({"w": [[1], [1, 2]]}, "stack a list"),
        ({"w": torch.ones(2).to_sparse()}, "to_dense"),
        ({"w": torch.ones(2, device="meta")}, "to_empty"),
        ({"w": np.ones(1, np.clongdouble)}, "complex256: convert it"),
        (nn.LazyLinear(2), "run the lazy module"),
    ],
)
def test_what_is_no_tensor_is_refused_with_a_mend(client, tensors, words):
    with pytest.raises(gradwire.InvalidArgumentError, match=words):
        client.push("m", tensors)


def test_numpy_says_what_it_cannot_hold(client):
    client.push("m", {"w": torch.ones(1, dtype=torch.bfloat16)})
    with pytest.raises(gradwire.InvalidArgumentError, match="framework='torch'"):
        client.pull("m", framework="numpy")
    with pytest.raises(gradwire.InvalidArgumentError, match="cannot be written"):
        client.pull("m", into={"w": [0.0]})


def test_a_modules_buffers_are_never_compressed(client, api):
    model = nn.BatchNorm1d(2)
    model.running_var.fill_(1.0001)
    client.push("m", model, compression="bf16")
    assert torch.equal(api.pull().tensors["running_var"], model.running_var)
    api.push({"b": Buffer([1.0001])})
    assert client.pull("m", encoding="bf16").tensors["b"] == 1.0001


def test_a_list_of_specs_may_fill_several_messages(client):
    sent = {f"{i:0200}": np.float32(i) for i in range(12_000)}
    client.push("m", sent)
    assert client.pull("m", framework="numpy").tensors == sent


def test_autograd_notices_that_weights_were_loaded(client):
    model = nn.Linear(2, 2)
    client.push("m", model)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    client.pull("m", into=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
