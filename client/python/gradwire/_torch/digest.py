"""Checksums of tensors, used to detect changed weights and to recognize checkpoints.

A write through `tensor.data` does not advance PyTorch's version counter, so only the tensor's
contents reveal it.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence

import torch
import xxhash

from gradwire._tensors.device import packed
from gradwire._tensors.device.packs import Pack
from gradwire._tensors.device.runs import whole
from gradwire._tensors.slots import Slot
from gradwire._transport.interface import Encoded, Source

# Tensors on a device are summed there in rows of `_ROW` 64-bit words, `_ROWS_AT_ONCE` rows at a
# time.
_ROW = 512
_ROWS_AT_ONCE = 4096
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def digests_on_devices(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns a checksum of each tensor on a GPU. The same values on the host give another."""
    found = [0] * len(tensors)
    by_device = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            by_device[tensor.device].append(index)
    for indices in by_device.values():
        digests = digests_on_device([tensors[index] for index in indices])
        for index, digest in zip(indices, digests, strict=True):
            found[index] = digest
    return found


def digest_of_all(slots: Iterable[Slot]) -> str:
    """Returns one checksum of all the tensors, independent of their order and their devices."""
    parts = sorted(
        (source.spec[:3], 0 in source.spec.shape or _digest_of_bytes(source))
        for source in packed(list(slots))
    )
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


@torch.inference_mode()
def sums_of_bits(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns the sum of each tensor's numbers, read as integers of their own size.

    Up to that size, the sums of a tensor's shards add up to its own, on any device.
    """
    sums = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        kind = _INTEGERS[real.dtype.itemsize]
        sums[real.device, kind].append((index, real.view(kind).sum(dtype=kind)))
    found = [0] * len(tensors)
    for pairs in sums.values():
        indices, totals = zip(*pairs, strict=True)
        for index, total in zip(indices, torch.stack(totals).tolist(), strict=True):
            found[index] = total
    return found


def _digest_of_bytes(source: Source) -> int:
    hasher = xxhash.xxh3_64()
    for piece in source.encoded(0) if isinstance(source, Encoded) else [source.read()]:
        hasher.update(piece)
    return hasher.intdigest()


@torch.inference_mode()
def digests_on_device(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Sums each row of words on the tensors' one device, so that only the sums cross the bus."""
    by_type = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_type[tensor.dtype].append(index)
    sums, rows_of, rows = [], {}, 0
    for dtype, indices in by_type.items():
        row = 8 * _ROW // dtype.itemsize
        packs: list[Pack] = []
        for index in indices:
            run = whole(tensors[index])
            rows_of[index] = slice(rows, rows := rows + -(-run.size // row))
            while run.size:
                if not packs or packs[-1].is_full:
                    packs.append(Pack(_ROWS_AT_ONCE * row, row))
                *_, run = packs[-1].add(run)
        sums += [_sum_rows(pack, dtype, tensors[0].device) for pack in packs]
    host = torch.cat(sums).cpu().numpy()
    # The seed tells a tensor's own zeros from the padding.
    return [
        xxhash.xxh3_64_intdigest(host[rows_of[index]].data, seed=tensor.nbytes)
        for index, tensor in enumerate(tensors)
    ]


def _sum_rows(pack: Pack, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    flat = pack.gather(torch.empty(pack.size, dtype=dtype, device=device))
    # Each position in a row has its own factor. The shift keeps changes in the high bits of
    # different words from cancelling out.
    mixed = flat.view(torch.uint8).view(torch.int64).view(-1, _ROW).mul_(_factors(device))
    return mixed.bitwise_xor_(mixed >> 29).sum(1)


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2**62, [_ROW], generator=generator, device="cpu") * 2 + 1).to(device)
