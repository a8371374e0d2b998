"""Encodes and decodes tensors as FP16, BF16 or INT8, with the same bits as the C++ kernels.

FP16 and INT8 work in blocks of `BLOCK` elements, each stored as a float32 scale followed by the
scaled values. The helpers here take 2-D arrays, called `rows`, that hold one block in each row.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire._transport.interface import Spec
from gradwire.errors import InvalidArgumentError
from gradwire.v1 import tensor_pb2

Array = NDArray[Any]

BLOCK = 1024
# The protocol has no Encoding for top-k, so the client uses this value in the place of one. Top-k
# tensors are packed before they reach a transport, which then sends everything exactly.
TOPK = 255
# The number of elements processed at a time: few enough to stay in the cache between passes.
_BATCH = 128 * BLOCK
# NumPy has no bfloat16, so bfloat16 values are held as their bits, in uint16.
_FLOATS: dict[int, Any] = {
    tensor_pb2.DATA_TYPE_FLOAT32: np.float32,
    tensor_pb2.DATA_TYPE_FLOAT64: np.float64,
    tensor_pb2.DATA_TYPE_FLOAT16: np.float16,
    tensor_pb2.DATA_TYPE_BFLOAT16: np.uint16,
}
_WIDE = tensor_pb2.DATA_TYPE_FLOAT32, tensor_pb2.DATA_TYPE_FLOAT64
_TOP_EXPONENT = 254
_LARGEST_INT8 = np.float32(127)
_INT8_NOT_FINITE = -128
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal
_LARGEST_BF16 = np.uint32(0x7F7F0000).view(np.float32)


def encoding_for(spec: Spec, asked: int) -> int:
    """Returns `asked` if that encoding applies to this tensor, or 0 to send the tensor exactly.

    An encoding applies only to floats that it makes smaller, and never to buffers.
    """
    shrinks = spec.dtype in (_FLOATS if asked == tensor_pb2.ENCODING_INT8 else _WIDE)
    return asked if shrinks and not spec.is_buffer and asked != TOPK else 0


def encoded_size(encoding: int, count: int) -> int:
    """Returns the bytes that `count` elements take in FP16, BF16 or INT8, including the scales."""
    scales = 0 if encoding == tensor_pb2.ENCODING_BF16 else math.ceil(count / BLOCK)
    return (1 if encoding == tensor_pb2.ENCODING_INT8 else 2) * count + 4 * scales


def encode(
    spec: Spec, encoding: int, plain: memoryview, residual: Array | None = None
) -> Iterator[memoryview]:
    """Yields the encoded form of the tensor bytes `plain`, a batch at a time.

    With INT8, `residual` is added to the values before rounding, and is then overwritten with the
    new rounding error.
    """
    owed = None if residual is None else _batches(residual)
    for rows in _batches(np.frombuffer(plain, _FLOATS[spec.dtype])):
        with np.errstate(all="ignore"):
            floats = _as_float32(rows)
            if rows.dtype == np.float64 and (np.isinf(floats) & np.isfinite(rows)).any():
                raise beyond_float32_error(spec.name)
            if encoding == tensor_pb2.ENCODING_INT8:
                wire = _to_int8(floats, next(owed) if owed else None)
            else:
                wire = (_to_fp16 if encoding == tensor_pb2.ENCODING_FP16 else _to_bf16)(floats)
        yield wire.reshape(-1).view(np.uint8).data


def beyond_float32_error(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"tensor {name!r} holds a value beyond float32's range, which compression would make "
        "infinite: send it with no compression",
        "NOT_ENCODABLE",
    )


def decode(spec: Spec, encoding: int, take: Callable[[int], memoryview], plain: memoryview) -> None:
    """Decodes one tensor into `plain`. `take(n)` must return the next n encoded bytes."""
    for rows in _batches(np.frombuffer(plain, _FLOATS[spec.dtype])):
        encoded = take(encoded_size(encoding, rows.size))
        wire = np.frombuffer(encoded, np.uint8).reshape(len(rows), -1)
        floats = rows if rows.dtype == np.float32 else np.empty(rows.shape, np.float32)
        with np.errstate(all="ignore"):
            if encoding == tensor_pb2.ENCODING_FP16:
                _from_fp16(wire.view(np.uint16).copy(), floats)
            elif encoding == tensor_pb2.ENCODING_INT8:
                _from_int8(wire.view(np.int8), floats)
            else:
                np.left_shift(wire.view(np.uint16), 16, out=floats.view(np.uint32), dtype=np.uint32)
            if rows.dtype == np.uint16:
                rows[:] = _to_bf16(floats)
            elif floats is not rows:
                _convert(floats, rows)


def _as_float32(rows: Array) -> Array:
    if rows.dtype == np.uint16:
        return np.left_shift(rows, 16, dtype=np.uint32).view(np.float32)
    if rows.dtype == np.float32:
        return rows
    _convert(rows, floats := np.empty(rows.shape, np.float32))
    return floats


def _batches(values: Array) -> Iterator[Array]:
    """Yields views of `values` with one block in each row. A short last block is its own batch."""
    whole = len(values) - len(values) % BLOCK
    for first in range(0, whole, _BATCH):
        yield values[first : min(first + _BATCH, whole)].reshape(-1, BLOCK)
    if whole < len(values):
        yield values[None, whole:]


def _to_fp16(rows: Array) -> Array:
    scaled = np.abs(rows)
    # The bits of non-negative floats sort like integers, with infinity and then NaN highest.
    exponents = scaled.view(np.int32).max(axis=1, keepdims=True) >> 23
    extreme = exponents.max() >= _TOP_EXPONENT
    if extreme:
        finite = np.isfinite(rows)
        exponents = np.where(finite, scaled, 0).view(np.int32).max(axis=1, keepdims=True) >> 23
    scales = (np.maximum(exponents - 14, 1) << 23).view(np.float32)
    _multiply(rows, 1 / scales, scaled)
    if extreme:
        # At float32's highest exponent, a value that rounded up to 2^15 would decode as infinity.
        np.clip(scaled, -32752, 32752, out=scaled, where=finite & (exponents == _TOP_EXPONENT))
    wire = np.empty((len(rows), 2 + rows.shape[1]), np.float16)
    wire[:, :2] = scales.view(np.float16)
    _convert(scaled, wire[:, 2:])
    return wire


def _from_fp16(wire: Array, rows: Array) -> None:
    _convert(wire[:, 2:].view(np.float16), rows)
    _multiply(rows, wire[:, :2].view(np.float32), rows)


def _to_int8(rows: Array, residual: Array | None) -> Array:
    values = rows if residual is None else np.add(rows, residual, out=residual)
    steps = np.abs(values)
    peaks = steps.view(np.int32).max(axis=1, keepdims=True).view(np.float32)
    marked = None
    if not np.isfinite(peaks).all():
        # Adding the residual must not turn a finite value into an infinity.
        values = np.where(np.isfinite(values), values, rows)
        marked = ~np.isfinite(values)
        values[marked] = 0
        peaks = np.abs(values).max(axis=1, keepdims=True)
    scales = np.maximum(peaks / _LARGEST_INT8, _SMALLEST_SCALE)
    # The division may have rounded the scale up, so that 127 times the scale overflows.
    np.nextafter(scales, 0, out=scales, where=np.isinf(scales * _LARGEST_INT8))
    np.rint(np.multiply(values, 1 / scales, out=steps), out=steps)
    wire = np.empty((len(rows), 4 + rows.shape[1]), np.int8)
    wire[:, :4] = scales.view(np.int8)
    wire[:, 4:] = steps
    if marked is not None:
        wire[:, 4:][marked] = _INT8_NOT_FINITE
    if residual is not None:
        np.subtract(values, np.multiply(steps, scales, out=steps), out=residual)
    return wire


def _from_int8(wire: Array, rows: Array) -> None:
    steps = wire[:, 4:]
    np.multiply(steps, wire[:, :4].copy().view(np.float32), out=rows)
    if steps.min() == _INT8_NOT_FINITE:
        rows[steps == _INT8_NOT_FINITE] = np.nan


def _to_bf16(rows: Array) -> Array:
    """Returns bfloat16 bits, rounded to nearest even. Finite values never become infinite."""
    if not (rows.max() <= _LARGEST_BF16 and rows.min() >= -_LARGEST_BF16):
        rows = np.where(np.isinf(rows), rows, rows.clip(-_LARGEST_BF16, _LARGEST_BF16))
        rows[np.isnan(rows)] = np.nan
    bits = rows.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    return rounded.astype(np.uint16)


def _torch_for(rows: Array) -> Any:
    """Returns the torch module if it is already imported and suits `rows`, or else None.

    PyTorch converts float16 values 20 times faster than NumPy does.
    """
    return sys.modules.get("torch") if len(rows) > 1 and rows.flags.writeable else None


def _convert(rows: Array, output: Array) -> None:
    if torch := _torch_for(rows):
        torch.from_numpy(output).copy_(torch.from_numpy(rows))
    else:
        output[...] = rows


def _multiply(rows: Array, factors: Array, output: Array) -> None:
    if torch := _torch_for(rows):
        torch.mul(torch.from_numpy(rows), torch.from_numpy(factors), out=torch.from_numpy(output))
    else:
        np.multiply(rows, factors, out=output)
