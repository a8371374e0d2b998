"""What goes in comes out, and what is malformed is refused with nothing changed."""

import random
import zlib

import pytest
import torch
from support.bundles import (
    BF16,
    CHUNK,
    DTYPES,
    FP16,
    INT8,
    Alias,
    Buffer,
    chunks,
    pack,
    same_bits,
    spec,
)
from support.server import eventually
from support.stubs import refused, sgd

from gradwire.v1 import tensor_pb2 as pb
from gradwire.v1 import weights_pb2

ODD_SHAPES = {"first": (5,), "scalar": (), "one": (1,), "none": (0,), "flat": (3, 0), "end": (2, 3)}


@pytest.mark.parametrize("encoding", [0, FP16, BF16])
def test_scalars_and_empty_tensors_pass_through_a_round(api, encoding):
    api.train({name: torch.zeros(shape) for name, shape in ODD_SHAPES.items()}, round={"size": 2})
    ones = {name: torch.ones(shape) for name, shape in ODD_SHAPES.items()}
    for reply in api.round(ones, ones, encoding=encoding, reply_encoding=encoding):
        assert list(reply.tensors) == list(ODD_SHAPES)
        assert all(same_bits(reply.tensors[name], -ones[name]) for name in ones)


@pytest.mark.parametrize("tensors", [{}, {"none": torch.zeros(0)}], ids=["no tensors", "no bytes"])
def test_a_model_with_nothing_in_it(api, tensors):
    api.train(tensors)
    assert list(api.pull().tensors) == list(tensors)
    assert api.step(tensors).model.version.number == 2


@pytest.mark.parametrize("encoding", [0, FP16, BF16])
def test_every_type_keeps_its_bits(api, encoding):
    tensors = {
        "bfloat": torch.tensor([1, -0.0, 2.0**100, 2.0**-100], dtype=torch.bfloat16),
        "long": torch.tensor([2**53 + 1]),
        "mask": torch.tensor([True, False, True]),
    }
    for dtype in (
        DTYPES.keys() - {torch.bool} - ({torch.float32, torch.float64} if encoding else set())
    ):
        tensors[str(dtype)] = torch.randint(256, (3, 7 * dtype.itemsize), dtype=torch.uint8).view(
            dtype
        )
    statistics = torch.randn(9)
    api.push({**tensors, "statistics": Buffer(statistics)}, encoding=encoding)
    pulled = api.pull(encoding=encoding).tensors
    assert all(same_bits(pulled[name], tensor) for name, tensor in tensors.items())
    assert same_bits(pulled["statistics"], statistics)


@pytest.mark.parametrize("length", [524287, 524288, 524289])
def test_lengths_around_a_chunk(api, length):
    values = torch.arange(length, dtype=torch.float32)
    api.train({"w": values})
    assert same_bits(api.step({"w": 2 * values}).tensors["w"], 0 - values)


@pytest.mark.parametrize("encoding", [0, FP16, BF16])
def test_one_byte_a_chunk(api, encoding):
    tensors = {"a": torch.arange(1030.0) % 100, "b": torch.arange(3.0).double()}
    api.push_chunks(chunks(tensors, encoding, chunk_bytes=1))
    api.configure()
    reply = api.step(None, pieces=chunks({"a": -tensors["a"]}, encoding, chunk_bytes=1))
    assert same_bits(reply.tensors["a"], 2 * tensors["a"])
    assert same_bits(reply.tensors["b"], tensors["b"])


@pytest.mark.parametrize("seed", range(10))
def test_random_bundles_cut_anywhere(api, seed):
    generator = random.Random(seed)
    tensors = {}
    for index in range(generator.randrange(1, 12)):
        shape = [generator.choice([0, 1, 2, 3, 33, 64]) for _ in range(generator.randrange(4))]
        dtype = generator.choice([torch.float32, torch.float64, torch.half, torch.int8, torch.long])
        tensors[f"t{index} é\n/../"] = torch.randint(-100, 100, shape).to(dtype)
    encodings = [generator.choice([0, FP16, BF16]) for _ in range(2)]
    api.push_chunks(chunks(tensors, encodings[0], generator.choice([1021, 2053, 70001])))
    pulled = api.pull(encoding=encodings[1]).tensors
    assert list(pulled) == list(tensors)
    assert all(same_bits(pulled[name], tensor) for name, tensor in tensors.items())


def test_a_hundred_thousand_tensors(api):
    names = [f"layers.{i}.attention.projection.weight" for i in range(100_000)]
    values = torch.arange(100_000.0).view(-1, 1)
    api.train(dict(zip(names, values, strict=True)), sgd(momentum=0.9))
    reply = api.step(dict(zip(names, 3 * values, strict=True)))
    assert list(reply.tensors) == names
    assert torch.equal(torch.stack(list(reply.tensors.values())), -2 * values)


@pytest.mark.long
def test_a_tensor_over_two_gibibytes(api):
    size, block = 2**31 + 3, random.Random(0).randbytes(CHUNK + 2048)
    pieces = [memoryview(block)[i : i + min(CHUNK, size - i * CHUNK)] for i in range(1025)]

    def messages():
        first = pb.TensorChunk(tensors=[spec("big", size, dtype=pb.DATA_TYPE_UINT8)])
        yield weights_pb2.PushRequest(header={"model": "m"}, chunk=first)
        for piece in pieces:
            yield weights_pb2.PushRequest(chunk={"data": bytes(piece), "last": piece is pieces[-1]})

    assert api.weights.Push(messages()).model.size_bytes == size
    sent = received = 0
    for piece in pieces:
        sent = zlib.crc32(piece, sent)
    for response in api.start_pull():
        received = zlib.crc32(response.chunk.data, received)
    assert received == sent


@pytest.mark.long
def test_a_step_on_a_tensor_over_two_gibibytes(api):
    count = 2**29 + 3

    def pieces(value):
        yield pb.TensorChunk(tensors=[spec("w", count)])
        full = pack({"w": torch.full([CHUNK // 4], value)})[1]
        yield from (pb.TensorChunk(data=full) for _ in range(1024))
        yield pb.TensorChunk(data=pack({"w": [value, value, 7 * value]})[1], last=True)

    api.push_chunks(pieces(1.0))
    api.configure()
    api.step(None, pieces=pieces(0.25), reply="REPLY_NONE")
    values = [
        torch.frombuffer(bytearray(r.chunk.data), dtype=torch.float32).unique()
        for r in api.start_pull()
    ]
    assert [v.tolist() for v in values] == [[0.75]] * 1024 + [[0.75, 5.25]]


@pytest.mark.parametrize("name", ["embed.weight", "head.weight"])
def test_tied_weights_take_one_step_and_travel_once(api, name):
    tied = {"embed.weight": torch.ones(4), "head.weight": Alias("embed.weight")}
    api.train(tied, sgd(0.1, names=list(tied)))
    reply = api.step({name: torch.ones(4)})
    assert reply.model.size_bytes == 16
    assert reply.tensors["head.weight"] is reply.tensors["embed.weight"]
    assert reply.tensors["head.weight"].tolist() == pytest.approx([0.9] * 4)
    assert api.pull(names=["head.weight"]).tensors["head.weight"].tolist() == pytest.approx(
        [0.9] * 4
    )


@pytest.mark.parametrize(
    ("gradient", "words"),
    [
        (
            {"module.fc.weight": torch.ones(2, 3)},
            ['"module.fc.weight"', "(2, 3)", 'is "fc.weight"'],
        ),
        ({"fc.weight": torch.ones(3, 2)}, ['"fc.weight"', "(3, 2)", "(2, 3)"]),
        ({"fc.weight": torch.ones(2, 3).long()}, ["int64", "float32"]),
        ({"fc.weight": Buffer(torch.ones(2, 3))}, ["is_buffer"]),
        ({"mean": torch.ones(2)}, ["is_buffer"]),
        ({"fc.weight": torch.ones(2, 3), "twin": torch.ones(2, 3)}, ["tied"]),
    ],
)
def test_a_gradient_that_does_not_match(api, gradient, words):
    model = {"fc.bias": torch.zeros(2), "fc.weight": torch.zeros(2, 3), "twin": Alias("fc.weight")}
    api.train({**model, "mean": Buffer(torch.zeros(2))})
    with refused("INVALID_ARGUMENT", "TENSOR_MISMATCH", *words):
        api.step(gradient)
    assert api.version() == 1


def chunk(*specs, size=0, last=True):
    return pb.TensorChunk(tensors=specs, data=bytes(size), last=last)


INVALID = ("INVALID_ARGUMENT", "INVALID_TENSOR")
INCOMPLETE = ("INVALID_ARGUMENT", "INCOMPLETE_UPLOAD")
MALFORMED = {
    "overflow": ([chunk(spec("w", 2**32, 2**32, 4))], *INVALID, "shape"),
    "overflow beside a zero": ([chunk(spec("w", 0, 2**63, 2**63))], *INVALID, "shape"),
    "too many bytes": ([chunk(spec("w", 2), size=12)], *INVALID, "declare 8 bytes"),
    "bytes and no specs": ([chunk(size=4)], *INVALID, "declare 0 bytes"),
    "too few bytes": ([chunk(spec("w", 2), size=4)], *INCOMPLETE, '"w"'),
    "no last": ([chunk(spec("w", 2), size=8, last=False)], *INCOMPLETE, "`last`"),
    "a name twice": ([chunk(spec("w", 2), spec("w", 2), size=16)], *INVALID, "twice"),
    "no name": ([chunk(spec("", 2), size=8)], *INVALID, "name"),
    "no type": ([chunk(spec("w", 2, dtype=0), size=8)], *INVALID, "dtype"),
    "alias of nothing": ([chunk(spec("w", 2, alias_of="x"))], *INVALID, "before"),
    "encoded buffer": ([chunk(spec("w", 2, is_buffer=True, encoding=FP16))], *INVALID, "encoded"),
    "late spec": (
        [chunk(spec("w", 2), size=4, last=False), chunk(spec("x", 2), size=12)],
        *("INVALID_ARGUMENT", "INVALID_REQUEST", "after the first byte"),
    ),
    "large chunk": ([chunk(spec("w", 2), size=CHUNK + 1)], "INVALID_ARGUMENT", "INVALID_REQUEST"),
    "unknown type": ([chunk(spec("w", 2, dtype=99))], "UNIMPLEMENTED", "UNKNOWN_FIELD", "99"),
}


@pytest.mark.parametrize("call", ["push", "step"])
@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_bundle_changes_nothing(api, case, call):
    pieces, *refusal = MALFORMED[case]
    api.train({"w": torch.ones(2)})
    reserved = api.memory().reserved_bytes
    with refused(*refusal):
        api.push_chunks(pieces) if call == "push" else api.step(None, pieces=pieces)
    assert api.version() == 1
    eventually(lambda: api.memory().reserved_bytes <= reserved)


def test_a_terabyte_is_refused_before_any_of_it_is_sent(api):
    with refused("RESOURCE_EXHAUSTED", "TOO_LARGE", "1.0 TiB", "--memory-limit"):
        api.push_chunks([chunk(spec("w", 2**38), size=4, last=False)])
    assert not any(part.HasField("model") for part in api.status())


def test_compression_never_makes_a_value_infinite(api):
    largest = torch.finfo(torch.float32).max
    api.push({"w": [largest, -largest, 1e38], "wide": torch.tensor([1e300], dtype=torch.float64)})
    for encoding in (FP16, BF16, INT8):
        tolerance = {"abs": largest / 254} if encoding == INT8 else {"rel": 2**-8}
        pulled = api.pull(names=["w"], encoding=encoding).tensors["w"]
        assert pulled.tolist() == pytest.approx([largest, -largest, 1e38], **tolerance)
        with refused("OUT_OF_RANGE", "NOT_ENCODABLE", '"wide"'):
            api.pull(encoding=encoding)
