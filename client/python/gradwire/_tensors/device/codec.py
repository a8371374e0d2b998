"""Encodes and decodes FP16, BF16 and INT8 on a device, with the same bits as the C++ kernels.

`rows` hold one whole block in each row, and `wire` holds the bytes of one block in each row. No
function branches on a value, because that would wait for the device.
"""

from __future__ import annotations

import math

import torch

from gradwire._transport.codec import BLOCK, encoded_size
from gradwire.v1 import tensor_pb2

_MAGNITUDE, _INFINITY, _NAN, _LARGEST_BF16 = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x7F7F0000
_TOP_EXPONENT = 254
_INT8_NOT_FINITE = -128


def encode(encoding: int, flat: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
    """Returns the wire bytes of whole blocks.

    With INT8, `residual` is added to the values before rounding, and is then overwritten with the
    new rounding error.
    """
    rows = flat.view(-1, BLOCK).float()
    if encoding == tensor_pb2.ENCODING_BF16:
        return _to_bf16(rows).view(-1).view(torch.uint8)
    wire = rows.new_empty((len(rows), encoded_size(encoding, BLOCK)), dtype=torch.uint8)
    if encoding == tensor_pb2.ENCODING_FP16:
        _to_fp16(rows, wire)
    else:
        _to_int8(rows, wire, None if residual is None else residual.view(-1, BLOCK))
    return wire.view(-1)


def decode(encoding: int, wire: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the flat values of whole blocks."""
    if encoding == tensor_pb2.ENCODING_BF16:
        return (wire.view(torch.int16).int() << 16).view(torch.float32).to(dtype)
    wire = wire.view(-1, encoded_size(encoding, BLOCK))
    scales = wire.view(torch.float32)[:, :1]
    if encoding == tensor_pb2.ENCODING_FP16:
        rows = wire.view(torch.float16)[:, 2:] * scales
        marked = rows.isnan()
    else:
        steps = wire.view(torch.int8)[:, 4:]
        rows, marked = steps * scales, steps == _INT8_NOT_FINITE
    # NaN is written last, because a GPU's arithmetic gives it other bits than a CPU's.
    values = _to_bf16(rows) if dtype is torch.bfloat16 else rows.to(dtype)
    return values.masked_fill_(marked, math.nan).view(-1)


def _to_fp16(rows: torch.Tensor, wire: torch.Tensor) -> None:
    exponents = _finite_peaks(rows).view(torch.int32) >> 23
    shifts = (exponents - 14).clamp_(min=1)
    wire.view(torch.int32)[:, :1] = shifts << 23
    scaled = rows * ((_TOP_EXPONENT - shifts) << 23).view(torch.float32)
    # At float32's highest exponent, a value that rounded up to 2^15 would decode as infinity.
    limits = torch.full_like(scaled[:, :1], math.inf)
    limits.masked_fill_(exponents == _TOP_EXPONENT, 32752)
    halves = wire.view(torch.float16)[:, 2:]
    halves.copy_(torch.where(rows.isinf(), rows, scaled.clamp_(-limits, limits)))
    halves.masked_fill_(rows.isnan(), math.nan)


def _to_int8(rows: torch.Tensor, wire: torch.Tensor, residual: torch.Tensor | None) -> None:
    if residual is not None:
        # Adding the residual must not turn a finite value into an infinity.
        rows = torch.where(residual.add_(rows).abs() < math.inf, residual, rows)
    peaks, marked = _finite_peaks(rows), ~(rows.abs() < math.inf)
    # The divisor is a tensor, because a GPU divides by a number as a product with its inverse.
    scales = (peaks / torch.full_like(peaks, 127)).clamp_(min=torch.finfo(torch.float32).tiny)
    # The division may have rounded the scale up, so that 127 times the scale overflows.
    scales.view(torch.int32).sub_((scales * 127).isinf().int())
    steps = (rows * scales.reciprocal()).round_().masked_fill_(marked, _INT8_NOT_FINITE)
    wire.view(torch.float32)[:, :1] = scales
    wire.view(torch.int8)[:, 4:] = steps
    if residual is not None:
        torch.sub(rows, steps.mul_(scales), out=residual).masked_fill_(marked, 0)


def _finite_peaks(rows: torch.Tensor) -> torch.Tensor:
    return rows.abs().nan_to_num_(0, 0).amax(1, keepdim=True)


def _to_bf16(rows: torch.Tensor) -> torch.Tensor:
    """Rounds to nearest even. Finite values never become infinite."""
    bits = rows.view(torch.int32)
    magnitudes = bits & _MAGNITUDE
    rounded = magnitudes.clamp(max=_LARGEST_BF16).add_((bits >> 16) & 1).add_(0x7FFF)
    rounded.masked_fill_(magnitudes == _INFINITY, _INFINITY)
    rounded.masked_fill_(magnitudes > _INFINITY, _NAN)
    return (rounded.bitwise_or_(bits ^ magnitudes) >> 16).short().view(torch.bfloat16)
