"""Top-k tensors and a step's deltas on stock stubs, built from the protocol's description."""

import math
import struct

import pytest
import torch
from support import deltas
from support.bundles import spec
from support.stubs import TIMEOUT, refused, reply_of, requests

from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import tensor_pb2 as pb


def packed(integers, exponents=(-1, 2), unit=3.0, count=None):
    (bits,) = struct.unpack("<Q", struct.pack("<d", unit))
    return struct.pack(f"{len(exponents)}b", *exponents) + deltas.pack(integers, bits, count)


def topk(data, size=2000, dtype=pb.DATA_TYPE_FLOAT32, **fields):
    sparse = {"form": pb.SPARSE_FORM_TOPK, "dtype": dtype, "shape": [size]}
    tensors = [spec("w", len(data), dtype=pb.DATA_TYPE_UINT8, sparse=sparse, **fields)]
    return pb.TensorChunk(tensors=tensors, data=data, last=True)


def all_reduce(api, chunk, group):
    header = {"group": group, "contributor": {"worker": "a"}, "round": {"size": 1}}
    messages = requests(reduce.AllReduceRequest, header, [chunk])
    return reply_of(list(api.reduce.AllReduce(iter(messages), timeout=TIMEOUT)))


def test_an_entry_is_its_integer_times_the_unit_and_a_power_of_two(api):
    api.train({"w": torch.zeros(2000)})
    weights = api.step(None, pieces=[topk(packed({3: 1, 1999: -2}))]).tensors["w"]
    assert (weights[3], weights[1999], weights.count_nonzero()) == (-1.5, 24, 2)


def test_a_step_that_takes_deltas_gets_one_from_its_base(api):
    before = torch.randn(5000)
    base = api.train({"w": before}, sparse_steps=True)
    reply = api.step({"w": torch.randn(5000) / 100}, base=base, takes_deltas=True)
    delta = bytes(reply.tensors["w"].tolist())
    after = deltas.apply(before, delta)
    assert len(delta) < before.nbytes / 30
    assert 200 < (after != before).sum() <= 5 * 64
    assert torch.equal(after, api.step({"w": torch.zeros(5000)}, weight=0).tensors["w"])


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        (topk(b"\0"), "a byte for each block"),
        (topk(b"\0" * 9), "too short"),
        (topk(packed({2000: 1})), "an index beyond its tensor"),
        (topk(packed({1: 1}, count=3)), "fewer"),
        (topk(packed({1: 1}) + b"\0"), "more bytes"),
        (topk(packed({1: 2**16})), "too large"),
        (topk(packed(dict.fromkeys(range(129), 1))), "more than 64 entries"),
        (topk(packed({1: 1}), dtype=pb.DATA_TYPE_INT32), "only a float tensor"),
        (topk(packed({1: 1}), is_buffer=True), "neither a buffer"),
    ],
)
def test_bad_bytes_change_nothing(api, chunk, words):
    api.train({"w": torch.zeros(2000)})
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", words):
        api.step(None, pieces=[chunk])
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", words):
        all_reduce(api, chunk, "bad-topk")
    assert api.version() == 1


@pytest.mark.parametrize(
    "data", [packed({}, unit=math.nan), packed({1: 9}, (127, 0))], ids=["unit", "value"]
)
def test_a_value_that_is_not_finite_does_not_count(api, data):
    api.train({"w": torch.zeros(2000)})
    assert api.step(None, pieces=[topk(data)]).outcome == "NOT_FINITE"
    assert api.version() == 1


def test_what_cannot_work_is_refused(api):
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "send it dense"):
        api.push_chunks([topk(packed({1: 1}))])
    with refused("INVALID_ARGUMENT", "INVALID_REQUEST", "overlap has nothing to hide"):
        api.train({"w": torch.zeros(2000)}, sparse_steps=True, round={"size": 1, "overlap": True})
