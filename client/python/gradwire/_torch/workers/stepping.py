"""Runs the local optimizer on a round's gradients and rates, in place of this worker's own."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from gradwire._torch.placing import with_strides_of
from gradwire._torch.schedule import rate_of


@contextlib.contextmanager
def at_rates(optimizer: torch.optim.Optimizer, schedule: Mapping[str, float]) -> Iterator[None]:
    """Uses the learning rates of the round's most senior worker, as the server would."""
    own = {}
    for number, group in enumerate(optimizer.param_groups):
        rate = schedule.get(f"lr.{number}")
        if rate is not None and rate != rate_of(group):
            own[number] = lr = group["lr"]
            group["lr"] = lr.new_tensor(rate) if torch.is_tensor(lr) else rate
    try:
        yield
    finally:
        for number, lr in own.items():
            optimizer.param_groups[number]["lr"] = lr


@contextlib.contextmanager
def keeping_gradients(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Gives the parameters their own gradients back, which may be views that others hold."""
    own = [(parameter, parameter.grad) for parameter in parameters]
    try:
        yield
    finally:
        for parameter, gradient in own:
            parameter.grad = gradient


def step_without_hooks(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """Runs the optimizer's own algorithm. Its wrapper has run the step hooks."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, *arguments)


def as_gradient(value: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Gives `value` the device, type and strides that the parameter's gradient must have."""
    dtype = getattr(parameter, "grad_dtype", parameter.dtype) or value.dtype
    gradient: torch.Tensor = with_strides_of(value.to(parameter.device, dtype), parameter)
    return gradient


def clip(parameters: list[torch.Tensor], limit: float) -> None:
    """Works like `clip_grad_norm_`, which takes no sparse gradient, and no mix of meshes."""
    by_mesh = collections.defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    norms = []
    for mesh, group in by_mesh.items():
        gradients: list[Any] = [each.grad for each in group]
        norm: Any = torch.nn.utils.get_total_norm(
            [g.values() if g.is_sparse else g for g in gradients]
        )
        norms.append(norm if mesh is None else norm.full_tensor())
    total = torch.nn.utils.get_total_norm(norms)
    for group in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(group, limit, total)
