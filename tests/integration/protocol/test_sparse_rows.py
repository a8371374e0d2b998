"""Sparse tensors on stock stubs, built from the protocol's description."""

import pytest
import torch
from support.bundles import raw, spec
from support.server import eventually
from support.stubs import TIMEOUT, background, refused, reply_of, requests, sgd

from gradwire.v1 import reduce_pb2 as reduce
from gradwire.v1 import tensor_pb2 as pb


def rows(indices, values, shape=(1000, 2), name="w"):
    values = torch.as_tensor(values, dtype=torch.float32)
    specs = [
        spec(f"indices/{name}", len(indices), dtype=pb.DATA_TYPE_INT64),
        spec(name, *values.shape, sparse={"dtype": pb.DATA_TYPE_FLOAT32, "shape": shape}),
    ]
    return pb.TensorChunk(tensors=specs, data=raw(torch.tensor(indices)) + raw(values), last=True)


def all_reduce(api, chunk, worker, size, group):
    header = {"group": group, "contributor": {"worker": worker}, "round": {"size": size}}
    messages = requests(reduce.AllReduceRequest, header, [chunk])
    return reply_of(list(api.reduce.AllReduce(iter(messages), timeout=TIMEOUT)))


def test_only_a_caller_that_asks_gets_rows_back(api):
    base = api.train({"w": torch.zeros(1000, 2)})
    asked = api.step(None, pieces=[rows([3, 999], [[1, 2], [3, 4]])], base=base, takes_rows=["w"])
    assert asked.tensors["indices/w"].tolist() == [3, 999]
    assert asked.tensors["w"].tolist() == [[-1, -2], [-3, -4]]
    whole = api.step(None, pieces=[rows([4], [[1, 1]])], base=asked.model.version)
    assert whole.tensors["w"].shape == (1000, 2)
    behind = api.step(None, pieces=[rows([0], [[1, 1]])], base=base, takes_rows=["w", "unknown"])
    assert behind.tensors["indices/w"].tolist() == [0, 3, 4, 999]


def without_indices():
    chunk = rows([1], [[1, 1]])
    del chunk.tensors[0]
    return chunk


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        (rows([5, 5], [[1, 1], [1, 1]]), "has row 5 after row 5"),
        (rows([-1], [[1, 1]]), "has no row -1"),
        (rows([1000], [[1, 1]]), "has no row 1000"),
        (rows([2**62], [[1, 1]]), "below 1000"),
        (rows([1], [[1, 1, 1]]), "divides"),
        (rows([1, 2], [[1, 1]]), "an int64 for each row"),
        (without_indices(), "directly before it"),
    ],
)
def test_bad_rows_change_nothing(api, chunk, words):
    api.train({"w": torch.zeros(1000, 2)})
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", words):
        api.step(None, pieces=[chunk])
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", words):
        all_reduce(api, chunk, "a", 1, "bad-rows")
    assert api.version() == 1


def test_rows_cannot_be_pushed_or_differ_in_width(api):
    with refused("INVALID_ARGUMENT", "INVALID_TENSOR", "send it dense"):
        api.push_chunks([rows([1], [[1, 1]])])
    first = background(all_reduce, api, rows([1], [[2, 2]]), "a", 2, "widths")
    eventually(lambda: api.group_status("widths").oldest_open_round.arrived == ["a"])
    with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH", "rows of 1", "rows of 2"):
        all_reduce(api, rows([1], [[1]]), "b", 2, "widths")
    all_reduce(api, rows([0], [[4, 4]]), "b", 2, "widths")
    assert first.result().tensors["w"].tolist() == [[2, 2], [1, 1]]


def test_an_all_reduce_needs_no_memory_for_the_dense_tensor(start):
    api, shape = start("--memory-limit=16MiB"), (2**30, 2)
    reply = all_reduce(api, rows([2**30 - 1], [[1, 2]], shape), "a", 1, "g")
    assert reply.tensors["indices/w"].tolist() == [2**30 - 1]


def test_rows_in_an_open_round_survive_a_stop(start, tmp_path):
    api = start(f"--state-dir={tmp_path}")
    api.train({"w": torch.zeros(1000, 2)}, sgd(), round={"size": 3})
    api.step(None, "a", pieces=[rows([1], [[4, 4]])], reply=reduce.REPLY_NONE)
    api.step({"w": torch.ones(1000, 2)}, "b", reply=reduce.REPLY_NONE)
    api.server.stop()
    api = start(f"--state-dir={tmp_path}")
    reply = api.step(None, "c", pieces=[rows([1, 2], [[2, 2], [4, 4]])], weight=2)
    assert reply.tensors["w"][:3, 0].tolist() == [-0.25, -2.25, -2.25]
