"""Serializes and parses the specs of a bundle, for both transports."""

from __future__ import annotations

import functools

from gradwire._transport import codec
from gradwire._transport.interface import Part, Sparse, Spec
from gradwire.errors import InvalidArgumentError
from gradwire.v1 import tensor_pb2

_SPEC_BYTES = 1 << 20
# Spec lists are cached, because training sends and receives the same few at every step.
REMEMBERED_LISTS = 64


@functools.lru_cache(REMEMBERED_LISTS)
def pack_specs(specs: tuple[Spec, ...], asked: int) -> list[bytes]:
    """Serializes specs as the `tensors` fields of as many chunks as they need, one entry each.

    `asked` is the encoding for the tensors that it applies to.
    """
    lists = [bytearray()]
    for spec in specs:
        encoding = codec.encoding_for(spec, asked)
        part = spec.part._asdict() if spec.part else None
        sparse = spec.sparse._asdict() if spec.sparse else None
        chunk = tensor_pb2.TensorChunk(
            tensors=[{**spec._asdict(), "encoding": encoding, "part": part, "sparse": sparse}]
        )
        packed = chunk.SerializeToString()
        if len(packed) > _SPEC_BYTES:
            raise InvalidArgumentError(
                f"the tensor name that starts {spec.name[:40]!r} is too long: shorten it",
                "INVALID_TENSOR",
            )
        if len(lists[-1]) + len(packed) > _SPEC_BYTES:
            lists.append(bytearray())
        lists[-1] += packed
    return [bytes(packed) for packed in lists]


@functools.lru_cache(REMEMBERED_LISTS)
def unpack_specs(packed: bytes) -> tuple[tuple[Spec, ...], tuple[int, ...]]:
    """Parses the concatenated `tensors` fields of chunks into specs and their encodings."""
    tensors = tensor_pb2.TensorChunk.FromString(packed).tensors
    return tuple(map(_spec, tensors)), tuple(tensor.encoding for tensor in tensors)


def _spec(t: tensor_pb2.TensorSpec) -> Spec:
    part = Part(tuple(t.part.shape), t.part.first_element) if t.HasField("part") else None
    sparse = None
    if t.HasField("sparse"):
        sparse = Sparse(t.sparse.form, t.sparse.dtype, tuple(t.sparse.shape))
    return Spec(t.name, t.dtype, tuple(t.shape), t.alias_of, t.is_buffer, part, sparse)
