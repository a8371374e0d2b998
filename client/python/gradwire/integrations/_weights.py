"""Counts the tokens or examples of a batch, and weighs the gradients that a step accumulates."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from gradwire import InvalidArgumentError

# The label that PyTorch's and Hugging Face's losses ignore.
_IGNORED = -100


def predicts_next_token(module: torch.nn.Module) -> bool:
    """Returns whether the module has a causal language model, which ignores the first label."""
    inner: Any
    for inner in module.modules():
        if hasattr(inner, "can_generate") and inner.can_generate():
            return not inner.config.is_encoder_decoder
    return False


def count(batch: Any, is_causal: bool) -> float:
    """Returns the number of labels that the loss counts, or else the number of examples."""
    if isinstance(batch, Mapping):
        labels = batch.get("shift_labels", batch.get("labels"))
        if isinstance(labels, torch.Tensor) and labels.dtype in (torch.int32, torch.int64):
            if is_causal and labels.dim() > 1 and "shift_labels" not in batch:
                labels = labels[..., 1:]
            return float(labels.ne(_IGNORED).sum())
    if (examples := _examples_in(batch)) is None:
        raise InvalidArgumentError(
            f"a batch of type {type(batch).__name__} has no tensor whose examples can be counted: "
            "pass Run(weigh=...) a function that returns a batch's size"
        )
    return examples


def _examples_in(batch: Any) -> int | None:
    """Returns the length of the first tensor or array in the batch."""
    if getattr(batch, "ndim", 0):
        return len(batch)
    if dataclasses.is_dataclass(batch):
        batch = vars(batch)
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    parts = batch if isinstance(batch, list | tuple) else ()
    return next((size for size in map(_examples_in, parts) if size is not None), None)


class Accumulation:
    """Makes the gradients of one step the weighted mean over its micro-batches.

    Frameworks add micro-batches up as equals. Before each backward pass, this class rescales the
    sum so far, so that the next gradient enters in the right proportion. Losses are left alone, and
    micro-batches of equal weight cost nothing.
    """

    # The gradients times `_unit` are the weighted sum over the micro-batches so far.
    _unit: float
    _weight: float
    _loss: torch.Tensor | float

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._reset()

    def add(self, weight: float, divisor: float) -> None:
        """Call this before a micro-batch's backward pass, if its weight is not 0.

        `divisor` is what the framework divides the micro-batch's mean loss by.
        """
        unit = weight * divisor
        if self._unit:
            self._scale(self._unit / unit)
        self._unit, self._weight = unit, self._weight + weight

    def add_loss(self, loss: torch.Tensor) -> None:
        """Notes a loss of the current micro-batch, after the framework's division."""
        self._loss = self._loss + loss.detach().float().mean() * self._unit

    def nothing(self) -> torch.Tensor:
        """Returns a loss whose gradient is zero, to stand for a micro-batch of weight 0.

        The real loss of such a micro-batch may be NaN, and a GradScaler needs some gradient.
        """
        parameters = (each for group in self._optimizer.param_groups for each in group["params"])
        smallest = min((each for each in parameters if each.requires_grad), key=torch.numel)
        if self._weight:
            return torch.zeros((), device=smallest.device, requires_grad=True)
        return smallest.flatten()[:0].sum()

    def finish(self) -> tuple[float, dict[str, float]]:
        """Rescales the gradients to the mean, and returns the step's weight and metrics."""
        weight, metrics = self._weight, {}
        if weight:
            self._scale(self._unit / weight)
            if math.isfinite(loss := float(self._loss) / weight):
                metrics["loss"] = loss
        self._reset()
        return weight, metrics

    def _reset(self) -> None:
        self._unit = self._weight = self._loss = 0.0

    @torch.no_grad()
    def _scale(self, factor: float) -> None:
        for group in self._optimizer.param_groups if factor != 1 else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)
