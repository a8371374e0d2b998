"""Maps the protocol's element types to their sizes and to the names that NumPy and PyTorch use."""

import math

from gradwire._transport.interface import Spec
from gradwire.errors import InvalidArgumentError, UnsupportedError
from gradwire.v1 import tensor_pb2

_SIZES = {
    1: "int8 uint8 bool float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2",
    2: "float16 bfloat16 int16 uint16",
    4: "float32 int32 uint32",
    8: "float64 int64 uint64 complex64",
    16: "complex128",
}
_TYPES = {
    tensor_pb2.DataType.Value(f"DATA_TYPE_{name.upper()}"): (name, size)
    for size, names in _SIZES.items()
    for name in names.split()
}
_COMPLEX = tensor_pb2.DATA_TYPE_COMPLEX64, tensor_pb2.DATA_TYPE_COMPLEX128
_NUMBERS = {name: number for number, (name, _) in _TYPES.items()}


def number_of(type_name: str, tensor: str) -> int:
    """Returns the DataType for a name such as "float32". `tensor` names the tensor in an error."""
    if type_name in _NUMBERS:
        return _NUMBERS[type_name]
    raise InvalidArgumentError(
        f"tensor {tensor!r} has the type {type_name}: convert it to one of {', '.join(_NUMBERS)}",
        "INVALID_TENSOR",
    )


def name_of(spec: Spec) -> str:
    if spec.dtype in _TYPES:
        return _TYPES[spec.dtype][0]
    raise UnsupportedError(
        f"tensor {spec.name!r} has a type that this client lacks: upgrade the client",
        "UNKNOWN_FIELD",
    )


def is_float_or_complex(spec: Spec) -> bool:
    return spec.dtype <= tensor_pb2.DATA_TYPE_BFLOAT16 or spec.dtype in _COMPLEX


def is_reducible(spec: Spec) -> bool:
    """Returns whether rounds can combine this type. 8-bit and 4-bit floats can only be stored."""
    return spec.dtype <= tensor_pb2.DATA_TYPE_BOOL or spec.dtype in _COMPLEX


def size_in_bytes(spec: Spec) -> int:
    return math.prod(spec.shape) * _TYPES[spec.dtype][1]


def offset_of(spec: Spec) -> int:
    """Returns how many bytes of the whole tensor come before this part of it."""
    return spec.part.first_element * _TYPES[spec.dtype][1] if spec.part else 0


def describe(spec: Spec) -> str:
    """Formats a tensor's type and shape for an error message."""
    return f"{name_of(spec)} {spec.shape}"
