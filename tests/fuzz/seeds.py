"""Writes a few valid inputs for a fuzzer to start from: seeds.py PARSER FOLDER."""

import itertools
import struct
import sys
from pathlib import Path

from gradwire.v1.tensor_pb2 import TensorChunk

CHECKPOINTS = sorted(Path(__file__).parents[1].glob("state/format-1/models/*/0*"))
VALUES = [0.0, -0.0, 1.0, -3e38, 1e-45, 65504.0, float("inf"), float("nan"), *range(1100)]


def chunks():
    for dtype, encoding in itertools.product((1, 2), range(4)):
        specs = [
            {"name": "w", "dtype": dtype, "shape": [3, 400], "encoding": encoding},
            {"name": "tied", "alias_of": "w"},
            {"name": "empty", "dtype": 13, "shape": [0, 2], "is_buffer": True},
            {"name": "p", "dtype": 8, "shape": [2], "part": {"shape": [2, 2], "first_element": 1}},
        ]
        yield TensorChunk(tensors=specs, data=bytes(range(64)), last=True).SerializeToString()


def codecs():
    for choice, count in itertools.product(range(6), (5, 40, len(VALUES))):
        yield bytes([choice]) + struct.pack(f"{count}{'fd'[choice % 2]}", *VALUES[:count])


def deltas():
    """A type's number, the count of its elements, and a delta with changes at 0, 1, 2..."""
    for dtype, count in itertools.product((1, 2, 4, 9, 17), (0, 4, 256)):
        group = bytes([0]) + b"\xff" * -(-count // 8) if count else b""
        yield struct.pack("<BHQQ", dtype - 1, 3000, 0, count) + 2 * group


def topk():
    """A float type's number, the count of its elements, and entries at 0, 1, 2..."""
    for dtype, count, shift in itertools.product(range(4), (4, 256), (b"", b"\x43")):
        group = bytes([0]) + b"\xff" * -(-count // 8)
        yield struct.pack("<BH3bdQ", dtype, 3000, -3, 0, 20, 0.75, count) + group + shift + group


def safetensors():
    return (path.read_bytes() for folder in CHECKPOINTS for path in folder.glob("*.safetensors"))


def checkpoints():
    names = "state.json", "weights.safetensors", "optimizer.safetensors"
    for folder in CHECKPOINTS:
        yield b"\n--\n".join((folder / name).read_bytes() for name in names)


if __name__ == "__main__":
    seeds = {
        each.__name__: each for each in (chunks, codecs, deltas, topk, safetensors, checkpoints)
    }
    corpus = Path(sys.argv[2])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds[sys.argv[1]]()):
        (corpus / f"seed-{number}").write_bytes(seed)
