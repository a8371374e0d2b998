"""Divides a tensor's elements among the ranks of a team.

A rank's *block* is a run of the tensor's rows. With FSDP2 it is the rank's own shard. A DTensor
that is sharded in another way is redistributed into blocks, and a plain tensor is one block. Ranks
that have the same block are its *replicas*, and each of them moves a share of it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from gradwire._tensors.torch_slots import local_of
from gradwire._torch.team.channel import Channel

# Each replica downloads a smaller block whole, which costs less than gathering it.
_SMALLEST_DIVIDED = 4096


class Division:
    """How one tensor is divided. Ranges count the whole tensor's elements, in row-major order.

    like: The DTensor whose layout the tensor has, or else None.
    group: The script's group of all the ranks, if it can gather tensors on `device`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        like: Any,
        channel: Channel,
        group: dist.ProcessGroup | None = None,
        device: Any = "cpu",
    ) -> None:
        self.shape, self.like, self._channel, self._group = shape, like, channel, group
        self.device = device if group else "cpu"
        self.block, self.local_shape = (0, math.prod(shape)), shape
        self._replica, self._replicas = channel.rank, channel.size
        # True if the rank's own tensor is its block.
        self.is_direct = True
        # False for a rank that repeats another's share, on a mesh that replicates in several ways.
        self._uploads = True
        if like is not None:
            self._follow_mesh()

    def _follow_mesh(self) -> None:
        mesh, self._placements = self.like.device_mesh, []
        self.device, self.local_shape = mesh.device_type, tuple(local_of(self.like).shape)
        self._replica, self._replicas = 0, 1
        first, self._rows = 0, self.shape[0] if self.shape else 1
        for dimension, at in enumerate(mesh.get_coordinate()):
            placement, size = self.like.placements[dimension], mesh.size(dimension)
            if size > 1 and not placement.is_replicate():
                wanted = Shard(0) if self.shape else Replicate()
                self.is_direct &= type(placement) is type(wanted) and placement == wanted
                placement = wanted
            self._placements.append(placement)
            if size > 1 and not placement.is_replicate():
                skipped, stop = _chunk(self._rows, at, size)
                first, self._rows = first + skipped, stop - skipped
            elif size > 1 and self._replicas == 1:
                self._replica, self._replicas, self._replicated_along = at, size, dimension
            else:
                self._uploads &= at == 0
        width = math.prod(self.shape[1:])
        self.block = first * width, (first + self._rows) * width

    @property
    def is_first_replica(self) -> bool:
        """Whether no earlier rank has the same values."""
        return self._uploads and self._replica == 0

    @property
    def is_gathered(self) -> bool:
        """Whether the replicas each download a share of the block, and exchange them."""
        return self._replicas > 1 and self.block[1] - self.block[0] >= _SMALLEST_DIVIDED

    @property
    def uses_mesh(self) -> bool:
        """Whether moving the tensor takes collectives on the script's device mesh."""
        return self.like is not None and (self.is_gathered or not self.is_direct)

    def downloaded(self) -> tuple[int, int]:
        first, stop = self.block
        if not self.is_gathered:
            return first, stop
        skipped, until = _chunk(stop - first, self._replica, self._replicas)
        return first + skipped, first + until

    def uploaded(self, is_buffer: bool) -> tuple[int, int]:
        # The replicas' buffers may differ, and the first's count, as in DDP.
        if self._uploads and self.is_gathered and not is_buffer:
            return self.downloaded()
        return self.block if self.is_first_replica else (self.block[0], self.block[0])

    def block_of(self, local: torch.Tensor) -> torch.Tensor:
        """Redistributes this rank's own shard into its block. All the ranks must call it."""
        if dist.is_initialized():
            return local_of(self.whole_of(local).redistribute(placements=self._placements))
        # The script has destroyed its groups, and the team is saving its last steps.
        mesh, size = self.like.device_mesh, math.prod(self.shape)
        places = torch.arange(size).view(self.shape)
        places = distribute_tensor(places, mesh, self.like.placements, src_data_rank=None)
        whole = torch.zeros(size, dtype=local.dtype, device="cpu")
        whole[local_of(places).cpu()] = local.detach().cpu()
        # Each byte is its owner's, or else 0.
        joined = self._channel.gather_tensors(whole.view(torch.uint8)).amax(0)
        return joined.view(local.dtype)[slice(*self.block)]

    def local_of(self, share: torch.Tensor) -> torch.Tensor:
        """Returns this rank's own shard, given the flat share that it has downloaded.

        All the ranks must call it.
        """
        block = self._gather(share) if self.is_gathered else share
        if self.is_direct:
            return block.view(self.local_shape)
        rows = block.view((self._rows, *self.shape[1:]) if self.shape else ())
        return local_of(
            self._wrap(rows, self._placements).redistribute(placements=self.like.placements)
        )

    def whole_of(self, local: torch.Tensor) -> Any:
        """Returns the DTensor of which `local` is this rank's shard."""
        return (
            self.like if local is local_of(self.like) else self._wrap(local, self.like.placements)
        )

    def _wrap(self, local: torch.Tensor, placements: Any) -> Any:
        strides = tuple(math.prod(self.shape[i + 1 :]) for i in range(len(self.shape)))
        return DTensor.from_local(
            local.detach().contiguous(),
            self.like.device_mesh,
            placements,
            shape=torch.Size(self.shape),
            stride=strides,
        )

    def _gather(self, share: torch.Tensor) -> torch.Tensor:
        size = self.block[1] - self.block[0]
        padded = share.new_empty(-(-size // self._replicas))
        padded[: len(share)] = share
        # Not every back end has every type, but all have bytes.
        own = padded.view(torch.uint8)
        group = (
            self._group
            if self.like is None
            else self.like.device_mesh.get_group(self._replicated_along)
        )
        if group is None:
            joined = self._channel.gather_tensors(own)
        else:
            joined = own.new_empty(self._replicas, len(own))
            dist.all_gather(list(joined), own, group)
        return joined.view(-1).view(share.dtype)[:size]


def _chunk(count: int, index: int, chunks: int) -> tuple[int, int]:
    """Returns the range of one chunk, by the rule of `torch.chunk`, which DTensors follow."""
    size = -(-count // chunks)
    return min(index * size, count), min((index + 1) * size, count)
