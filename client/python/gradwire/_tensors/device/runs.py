"""Describes where a source's or a target's elements are, so that a pack can copy them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Run(NamedTuple):
    """The elements [first, stop) of a tensor, in row-major order.

    If `base` is set, a source sends `base - tensor`. `base` is on the host.
    """

    tensor: torch.Tensor
    first: int
    stop: int
    base: torch.Tensor | None = None

    @property
    def size(self) -> int:
        return self.stop - self.first

    def part(self, first: int, stop: int) -> Run:
        return Run(self.tensor, self.first + first, self.first + stop, self.base)

    def of(self, tensor: torch.Tensor) -> Run:
        """Returns the same elements of another tensor."""
        return Run(tensor, self.first, self.stop)

    def views(self) -> list[torch.Tensor]:
        """Returns views that hold the elements in order: one, unless the tensor has gaps."""
        tensor, first, stop, _ = self
        if first == stop:
            return []
        if tensor.is_contiguous():
            return [tensor.as_strided((stop - first,), (1,), tensor.storage_offset() + first)]
        row = tensor.numel() // len(tensor)
        low, high = -(-first // row), stop // row
        if low > high:
            return Run(tensor[high], first % row, stop % row).views()
        head = Run(tensor[low - 1], first % row, row).views() if first % row else []
        tail = Run(tensor[high], 0, stop % row).views() if stop % row else []
        return [*head, tensor[low:high], *tail]


def whole(tensor: torch.Tensor, base: torch.Tensor | None = None) -> Run:
    return Run(tensor, 0, tensor.numel(), base)


def run_of(wrapper: object) -> Run | None:
    """Returns the run of a source or a target. Only those of PyTorch tensors have a `run`."""
    run = getattr(wrapper, "run", None)
    return run() if run else None
