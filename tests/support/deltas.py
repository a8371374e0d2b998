"""Deltas to and from bytes, written from docs/protocol.md and sharing no code with Gradwire."""

import struct

import torch
import xxhash

from gradwire.v1 import tensor_pb2 as pb
from support.bundles import DTYPES, raw


def checksum(tensor):
    data, block = raw(tensor), 1024 * tensor.dtype.itemsize
    hashes = [xxhash.xxh3_64_intdigest(data[at : at + block]) for at in range(0, len(data), block)]
    seeded = (xxhash.xxh3_64_intdigest(struct.pack("<Q", h), seed=i) for i, h in enumerate(hashes))
    return sum(seeded) % 2**64


def word_bits(dtype):
    return dtype.itemsize * (4 if dtype.is_complex else 8)


def words(tensor):
    data, size = raw(tensor), word_bits(tensor.dtype) // 8
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]


def pack_numbers(numbers, order=2):
    bits = ""
    for number in numbers:
        zeros = max(number.bit_length() - order, 0)
        low = order + max(zeros - 1, 0)
        bits += "0" * zeros + "1" + "".join(str(number >> i & 1) for i in range(low))
    return bytes([order]) + int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little")


def unpack_numbers(data, count):
    order, bits, numbers, at = data[0], "".join(f"{b:08b}"[::-1] for b in data[1:]), [], 0
    for _ in range(count):
        zeros = bits.index("1", at) - at
        low, at = order + max(zeros - 1, 0), at + zeros + 1
        numbers.append(int(("1" if zeros else "0") + bits[at : at + low][::-1], 2))
        at += low
    return numbers, data[1 + -(-at // 8) :]


def pack(changes, result_checksum, count=None):
    """`changes` maps each index to a signed difference."""
    indices = sorted(changes)
    gaps = [index - before - 1 for before, index in zip([-1, *indices], indices, strict=False)]
    numbers = [2 * d - 1 if d > 0 else -2 * d - 2 for d in map(changes.get, indices)]
    data = struct.pack("<QQ", result_checksum, len(changes) if count is None else count)
    for first in range(0, len(indices), 256):
        data += pack_numbers(gaps[first : first + 256]) + pack_numbers(numbers[first : first + 256])
    return data


def make(before, after):
    half = 2 ** (word_bits(after.dtype) - 1)
    pairs = enumerate(zip(words(before), words(after), strict=True))
    return pack(
        {i: (b - a + half) % (2 * half) - half for i, (a, b) in pairs if a != b}, checksum(after)
    )


def apply(before, delta):
    (expected, count), rest = struct.unpack("<QQ", delta[:16]), delta[16:]
    values, bits, index = words(before), word_bits(before.dtype), -1
    for first in range(0, count, 256):
        gaps, rest = unpack_numbers(rest, min(256, count - first))
        shift, rest = (rest[0] - 64, rest[1:]) if rest[0] >= 64 else (0, rest)
        numbers, rest = unpack_numbers(rest, len(gaps))
        for gap, number in zip(gaps, numbers, strict=True):
            index += gap + 1
            values[index] += ((number + 1) // 2 if number % 2 else -(number + 2) // 2) << shift
    data = bytearray(b"".join((v % 2**bits).to_bytes(bits // 8, "little") for v in values))
    after = torch.frombuffer(data, dtype=before.dtype).view(before.shape)
    assert (rest, checksum(after)) == (b"", expected)
    return after


def chunk_of(name, like, delta):
    """A whole bundle with one delta for a tensor of the type and shape of `like`."""
    sparse = pb.Sparse(form=pb.SPARSE_FORM_DELTA, dtype=DTYPES[like.dtype], shape=like.shape)
    spec = pb.TensorSpec(name=name, dtype=pb.DATA_TYPE_UINT8, shape=[len(delta)], sparse=sparse)
    return pb.TensorChunk(tensors=[spec], data=delta, last=True)


def nudge(tensor, fraction=0.01):
    """Changes the lowest byte of some elements in place, as a small step does."""
    lowest = tensor.detach().view(-1).view(torch.uint8)[:: tensor.dtype.itemsize]
    lowest[torch.rand(len(lowest)) < fraction] ^= 1
    return tensor


class Moved:
    """A `progress` function that adds up the sizes of a call's transfers."""

    def __init__(self):
        self.bytes = 0

    def __call__(self, done, total):
        if done == total:
            self.bytes += total

    def take(self):
        taken, self.bytes = self.bytes, 0
        return taken
